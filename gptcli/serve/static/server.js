// Requests to the server. The key lives in this variable alone, and is gone with the page.

let authorization = {};
let model; // the one that every request is for, if the server has several

export function useKey(key) {
  authorization = { Authorization: `Bearer ${key}` };
}

export function useModel(name) {
  model = name;
}

// An error has the `status`, `code` and `param` of a refusal, or no status if the server is out of reach.
export async function ask(path, body, signal) {
  const headers = { ...authorization, "Content-Type": "application/json" };
  const request = body ? { method: "POST", body: encoded({ model, ...body }) } : {};
  const response = await fetch(path, { ...request, headers, signal }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (response.ok) return response;
  const { status } = response;
  const refusal = (await response.json().catch(() => null))?.error;
  const message = status === 401 ? "The server needs its API key first." : refusal?.message;
  const error = new Error(message ?? `The server answered with status ${status}.`);
  throw Object.assign(error, { status, code: refusal?.code, param: refusal?.param });
}

// A `schema` is JSON text, and is sent as it is. Parsing it would round long numbers, and move keys such as "2".
function encoded({ schema, ...body }) {
  const format = `"response_format":{"type":"json_schema","json_schema":{"name":"reply","schema":${schema}}}`;
  return schema ? `${JSON.stringify(body).slice(0, -1)},${format}}` : JSON.stringify(body);
}

// The objects in a stream of server-sent events.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => ({ done: true }));
  let unfinished = "";
  for (let part = await read(); !part.done; part = await read()) {
    const messages = (unfinished + part.value).split("\n\n");
    unfinished = messages.pop();
    for (const message of messages) {
      if (message === "data: [DONE]") return;
      const event = JSON.parse(message.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection to the server was lost.");
}
