/**
 * Ask the server. Paths are relative, so the page works behind a prefix.
 * @param {string} path
 * @param {string[][]} query
 */
export async function get(path, query = []) {
  const response = await fetch(`api/v1/${path}?${new URLSearchParams(query)}`).catch(() => {
    throw new Error("The server is not answering. Trying again…");
  });
  if (response.ok) return response.json();
  const { detail } = await response.json().catch(() => ({}));
  throw new Error(typeof detail === "string" ? detail : `The server answered ${response.status}.`);
}
