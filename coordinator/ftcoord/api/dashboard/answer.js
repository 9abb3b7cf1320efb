// Gets one turn's answer from the OpenAI routes, and puts each way that it can end into words.
//
// A turn has its `prompt`, and gains `text`, `reasoning`, an `outcome` with its `tone`, and `figures`.
// It is `raw` if it continues a text. `forgets` counts the turns before it that the model no longer saw.

/** Its message is a whole sentence for the page. */
class Trouble extends Error {}

const sentence = (text) => (text.endsWith(".") ? text : `${text}.`);

/** Why a request was refused. `error` is missing where a proxy answered in the cluster's place. */
function refusal(status, error, turn) {
  const context = `the model's context of ${count(samples.at(-1).max_context, "token")}`;
  if (turn.tooLong) {
    if (turn.raw) return `The text and its answer do not fit ${context}. Shorten it, or lower the limit in Settings.`;
    return `This message does not fit ${context}. Shorten it.`;
  }
  if (status === 401) return "The cluster no longer accepts this API key.";
  if (status === 429) return "The cluster has too many requests waiting. Try again in a moment.";
  if (!error?.message) return `The coordinator cannot be reached: something on the way answered with status ${status}.`;
  if (status === 503) return sentence(`The cluster cannot answer now: ${error.message}`);
  return sentence(`The cluster ${status < 500 ? "refused this message" : "failed to answer"}: ${error.message}`);
}

/** The chunks of a stream of server-sent events. */
async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the stream ended early");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      yield JSON.parse(line.slice("data: ".length));
    }
  }
}

function post(turn, history, { system, ...settings }, signal) {
  const messages = [
    ...(system ? [{ role: "system", content: system }] : []),
    ...history.flatMap(({ prompt, text }) => [{ role: "user", content: prompt }, { role: "assistant", content: text }]),
    { role: "user", content: turn.prompt },
  ];
  const [path, prompt] = turn.raw ? ["v1/completions", { prompt: turn.prompt }] : ["v1/chat/completions", { messages }];
  const body = JSON.stringify({ ...prompt, ...settings, stream: true, stream_options: { include_usage: true } });
  return call(path, { method: "POST", headers: { "content-type": "application/json" }, body, signal });
}

/** The earlier turns that the model still sees: those with an answer, less any that were dropped. */
function historyOf(turns) {
  let history = [];
  for (const turn of turns.filter((each) => !each.raw)) {
    history = history.slice(turn.forgets);
    if (turn.text) history.push(turn);
  }
  return history;
}

/** Each drop of old turns costs a new prefill, so half of them go at once. */
async function begin(turn, earlier, settings, signal) {
  const history = turn.raw ? [] : historyOf(earlier);
  const crowded = history.at(-1)?.totalTokens > 0.75 * (samples.at(-1).max_context || Infinity);
  for (let dropped = crowded ? Math.floor(history.length / 2) : 0; ; ) {
    const response = await post(turn, history.slice(dropped), settings, signal);
    if (response.ok) {
      turn.forgets = dropped;
      return response;
    }
    const error = (await response.json().catch(() => null))?.error;
    const tooLong = response.status === 413 || error?.code === "context_length_exceeded";
    if (!tooLong || dropped === history.length) {
      turn.tooLong = tooLong;
      throw new Trouble(refusal(response.status, error, turn));
    }
    dropped += Math.ceil((history.length - dropped) / 2);
  }
}

async function receive(turn, earlier, settings, signal, changed) {
  const start = seconds();
  const response = await begin(turn, earlier, settings, signal);
  const first = seconds(); // the headers come with the first token
  let finish, usage;
  for await (const chunk of chunksOf(response)) {
    if (chunk.error) throw new Trouble(sentence(`The answer is incomplete: ${chunk.error.message}`));
    const [choice] = chunk.choices;
    turn.text += choice?.text ?? choice?.delta?.content ?? "";
    turn.reasoning += choice?.delta?.reasoning_content ?? "";
    finish = choice?.finish_reason ?? finish;
    usage = chunk.usage ?? usage;
    changed();
  }
  const tokens = usage.completion_tokens;
  const rate = tokens / (seconds() - start);
  turn.totalTokens = usage.total_tokens;
  turn.figures = facts(count(tokens, "token"), `first after ${whole(1000 * (first - start))} ms`, `${short(rate)} tokens/s`);
  if (finish !== "length") return turn.text ? "" : "The model gave an empty answer.";
  if (tokens !== settings.max_tokens) return "The answer was cut off at the end of the model's context.";
  return `The answer was cut off at the limit of ${count(tokens, "token")}, which Settings can raise.`;
}

/** Fills in `turn`, and calls `changed` as it grows. It never throws. */
async function answer(turn, earlier, settings, signal, changed) {
  try {
    turn.outcome = await receive(turn, earlier, settings, signal, changed);
    turn.tone = "warn";
  } catch (error) {
    turn.tone = signal.aborted ? "warn" : "bad";
    if (signal.aborted) turn.outcome = "Stopped.";
    else if (error instanceof Trouble) turn.outcome = error.message;
    else if (turn.text || turn.reasoning) turn.outcome = "The connection was lost, so the answer is incomplete.";
    else turn.outcome = "The coordinator cannot be reached.";
  }
}
