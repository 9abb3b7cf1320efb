// The box to try a prompt: a small client of the OpenAI routes.

/** Aborts the request in progress, if there is one. */
let running = null;

/** The chunks of a stream of server-sent events. */
async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      yield JSON.parse(line.slice("data: ".length));
    }
  }
}

function request(signal) {
  const { model, has_chat_template } = samples.at(-1);
  const content = $("#prompt").value;
  const [path, prompt] =
    has_chat_template && $("#mode").value === "chat"
      ? ["v1/chat/completions", { messages: [{ role: "user", content }] }]
      : ["v1/completions", { prompt: content }];
  const body = JSON.stringify({
    ...prompt,
    model,
    max_tokens: $("#limit").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  });
  return call(path, { method: "POST", headers: { "content-type": "application/json" }, body, signal });
}

/** Streams the answer onto the page, and returns a line about it. */
async function generate(signal) {
  const start = performance.now();
  const response = await request(signal);
  if (!response.ok) throw new Error((await response.json()).error.message);
  let firstMs, tokens;
  for await (const { error, choices, usage } of chunksOf(response)) {
    if (error) throw new Error(error.message);
    const text = choices[0]?.text ?? choices[0]?.delta.content ?? "";
    const reasoning = choices[0]?.delta?.reasoning_content ?? "";
    if (text || reasoning || usage) firstMs ??= performance.now() - start;
    if (reasoning) $("#reasoning").append(reasoning);
    $("#text").append(text);
    $("#answer").scrollTop = $("#answer").scrollHeight;
    tokens = usage?.completion_tokens ?? tokens;
  }
  const rate = (1000 * tokens) / (performance.now() - start);
  return `${count(tokens, "token")} · the first after ${whole(firstMs)} ms · ${short(rate)} tokens/s`;
}

$("#try").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  running = new AbortController();
  for (const part of ["#reasoning", "#text", "#outcome"]) write($(part), "", "");
  write($("#send"), "Stop");
  try {
    write($("#outcome"), await generate(running.signal));
  } catch (error) {
    if (running.signal.aborted) write($("#outcome"), "Stopped.");
    else write($("#outcome"), error.message, "bad");
  }
  running = null;
  write($("#send"), "Generate");
});

$("#prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("#try").requestSubmit();
});
