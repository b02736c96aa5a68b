// Sends requests with the stored token, saves downloads, and reports failures.
export const TOKEN_KEY = "tokenbook.token";
export const UNREACHABLE_MESSAGE = "The console did not respond. Check that it is running, then try again.";

export function fetchWithToken(url, options = {}, token = localStorage.getItem(TOKEN_KEY)) {
  return fetch(url, { ...options, headers: { Authorization: `Bearer ${token}` } });
}

export function showError(problem) {
  document.getElementById("error-toast").textContent = problem;
}

export async function downloadFile(link) {
  const response = await fetchWithToken(link.href).catch(() => null);
  if (response?.ok) saveResponse(response, link.download).catch(() => showError(UNREACHABLE_MESSAGE));
  else showError(response ? `The download failed. ${await readProblem(response)}` : UNREACHABLE_MESSAGE);
}

// Returns the message of an error page.
export async function readProblem(response) {
  const isHtml = response.headers.get("Content-Type")?.startsWith("text/html");
  const page = new DOMParser().parseFromString(isHtml ? await response.text() : "", "text/html");
  return page.getElementById("problem")?.textContent ?? `The console responded with status ${response.status}.`;
}

export async function saveResponse(response, name) {
  const href = URL.createObjectURL(await response.blob());
  const download = name || decodeURIComponent(response.headers.get("Content-Disposition").match(/.*filename(?:="|\*=UTF-8'')([^"]+)/)[1]);
  Object.assign(document.createElement("a"), { href, download }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
