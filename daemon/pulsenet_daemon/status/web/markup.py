"""HTML as a tree, so that a string can only ever become text."""

from xml.etree.ElementTree import Element, tostring

from pulsenet._format.control import printable


def tag(kind: str, /, *children: Element | str, **attributes: str) -> Element:
    """An HTML element, whose `kind` may carry classes, as in "p.reason".

    An underscore in an attribute's name becomes a hyphen.
    """
    name, *classes = kind.split(".")
    element = Element(name, {key.replace("_", "-"): value for key, value in attributes.items()})
    if classes:
        element.set("class", " ".join(classes))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        else:
            element.text = (element.text or "") + printable(child)
    return element


def document(root: Element) -> bytes:
    return f"<!doctype html>{tostring(root, encoding='unicode', method='html')}".encode()
