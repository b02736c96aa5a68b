// Refreshes a page that was rendered with `refresh_seconds`, and marks it as stale whenever it is not current.
const REQUEST_TIMEOUT_MS = 60_000;
const STALE_DELAY_MS = 10_000;
const TYPING_DELAY_MS = 1000;
let schedule = new AbortController();
let lastInputTime = -Infinity;

// Its message tells the reader why the page was not refreshed.
export class RefreshError extends Error {}

function markStale(reason) {
  const notice = document.getElementById("stale");
  notice.hidden = false;
  const text = notice.querySelector("span");
  if (text.textContent !== reason) text.textContent = reason;
}

function setTimer(callback, delayMs, signal) {
  const timer = setTimeout(callback, delayMs);
  signal.addEventListener("abort", () => clearTimeout(timer));
}

// Replacing the content would end the reader's selection, close an open list of options, or interrupt a word.
export function checkNoSelection() {
  const isSelecting = !getSelection().isCollapsed || (CSS.supports("selector(:open)") && document.querySelector(":is(select, input):open"));
  if (isSelecting) throw new RefreshError("It is not refreshed while you select something.");
}

export function stopRefresh() {
  schedule.abort();
}

// Call it after each rendering. `refreshPage(signal)` renders the page again, or throws.
export function scheduleRefresh(refreshPage, isFormResponse) {
  stopRefresh();
  const status = document.getElementById("updated");
  if (!status) return;
  const { signal } = (schedule = new AbortController());
  const intervalMs = status.dataset.refreshSeconds * 1000;
  let dueTime = Date.now() + intervalMs;
  let isPending = false;

  // A GET would discard a form's preview, errors or result.
  if (isFormResponse) return setTimer(() => markStale("It is not refreshed while it shows the result of a form."), intervalMs, signal);

  async function refreshIfDue() {
    if (isPending || Date.now() < dueTime) return;
    if (Date.now() > dueTime + STALE_DELAY_MS) markStale("It is waiting for a refresh.");
    if (document.hidden || document.body.hasAttribute("aria-busy") || Date.now() < lastInputTime + TYPING_DELAY_MS) return;
    isPending = true;
    const request = new AbortController();
    setTimer(() => markStale("The console is slow to respond."), STALE_DELAY_MS, AbortSignal.any([signal, request.signal]));
    try {
      checkNoSelection();
      await refreshPage(AbortSignal.any([signal, AbortSignal.timeout(REQUEST_TIMEOUT_MS)]));
    } catch (error) {
      if (!signal.aborted) markStale(error instanceof RefreshError ? error.message : "The console did not respond. The page keeps trying.");
    }
    request.abort();
    dueTime = Date.now() + intervalMs;
    isPending = false;
  }

  // Timers stop while the computer sleeps, so the due time is compared with the wall clock.
  const timer = setInterval(refreshIfDue, 250);
  signal.addEventListener("abort", () => clearInterval(timer));
  document.addEventListener("visibilitychange", refreshIfDue, { signal });
}

document.addEventListener("input", () => (lastInputTime = Date.now()));
