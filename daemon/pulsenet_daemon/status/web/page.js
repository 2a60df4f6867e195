// Keep the page live without a reload, which would lose it whenever the node restarts.
const PAUSE_MS = 2000;
const PATIENCE_MS = 8000;

async function refresh() {
  const reply = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!reply.ok) throw new Error(reply.statusText);
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
  document.title = fresh.title;
  // Somebody may be copying a name or a reason.
  if (getSelection().isCollapsed) {
    document.querySelector("main").replaceWith(fresh.querySelector("main"));
  }
}

async function keepLive() {
  // A hidden tab does not ask, so that a forgotten one costs the fleet nothing.
  if (!document.hidden) {
    const isStale = await refresh().then(() => false, () => true);
    document.body.classList.toggle("is-stale", isStale);
  }
  setTimeout(keepLive, PAUSE_MS);
}

setTimeout(keepLive, PAUSE_MS);
