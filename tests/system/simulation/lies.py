"""What a dishonest member does to the messages that it sends on each protocol."""

import msgspec

from pulsenet._format import messages, signing, wire
from pulsenet._format.holdings import Holdings
from pulsenet_daemon.p2p.transport import FETCH_PROTOCOL, STATUS_PROTOCOL


def corrupt(message, chance, records):
    at = chance.randrange(len(message))
    return message[:at] + bytes([message[at] ^ 1 << chance.randrange(8)]) + message[at + 1 :]


def garbage(message, chance, records):
    return chance.randbytes(chance.randrange(200)) if chance.random() < 0.3 else message


def false_holdings(message, chance, records):
    newest = max(records) + chance.randrange(3)
    return _in_report(message, holdings=Holdings((newest,), (newest,), ((1, newest),)))


def forged_head(message, chance, records):
    return _in_report(message, head=forgery(records))


def replayed_head(message, chance, records):
    return _in_report(message, head=chance.choice(list(records.values())).encoded)


def forgery(records):
    """The next record, right in all but its key."""
    head, secret = records[max(records)], signing.new_secret()
    record = msgspec.structs.replace(head.record, version=head.version + 1, parent=head.id)
    return signing.sign(secret, signing.Domain.RECORD, messages.encode(record))


def _in_report(message, **claims):
    news = messages.decode_any(message, wire.News, "News")
    if not isinstance(news, wire.Report):
        return message
    return messages.encode(msgspec.structs.replace(news, **claims))


LIES = {
    "corrupt pieces": (FETCH_PROTOCOL, corrupt),
    "short pieces": (FETCH_PROTOCOL, lambda message, *_: message[:-1]),
    "overlong pieces": (FETCH_PROTOCOL, lambda message, *_: message + bytes(5000)),
    "denied pieces": (FETCH_PROTOCOL, lambda *_: wire.NOT_HELD),
    "withheld pieces": (FETCH_PROTOCOL, lambda *_: None),
    "garbage for pieces": (FETCH_PROTOCOL, garbage),
    "corrupt news": (STATUS_PROTOCOL, corrupt),
    "garbage for news": (STATUS_PROTOCOL, garbage),
    "false holdings": (STATUS_PROTOCOL, false_holdings),
    "forged head": (STATUS_PROTOCOL, forged_head),
    "replayed head": (STATUS_PROTOCOL, replayed_head),
}
