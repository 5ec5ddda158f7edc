// Node loads this ahead of a headless Gemini CLI. Moorline adds a last line that calls `exports.setUp`.
const fs = require("node:fs");
const net = require("node:net");
const { once } = require("node:events");
const { setTimeout: sleep } = require("node:timers/promises");
const { pathToFileURL } = require("node:url");

// Gemini CLI later turns what is written there into its own log.
const print = process.stdout.write.bind(process.stdout);

exports.setUp = ({ nodeOptions, prompts }) => {
  // The agent's commands are not to load this.
  process.env.NODE_OPTIONS = nodeOptions;
  // It exits without waiting for a full pipe, which would lose the end of a long answer and the result after it.
  process.stdout._handle?.setBlocking?.(true);
  if (prompts) {
    // By the end of its first prompt it has loaded its core, so nothing is loaded out of order.
    process.stdin.once("end", () => takeMorePrompts(prompts).catch(giveUp));
  }
};

// It then exits after its turn, as it would have anyway.
function giveUp(error) {
  fs.writeSync(2, `Moorline cannot keep this Gemini CLI for another turn: ${error}\n`);
}

async function takeMorePrompts(prompts) {
  const entry = fs.realpathSync(process.argv[1]);
  const [core] = fs.readFileSync(entry, "utf8").match(/\.\/dist-\w+\.js/);
  const { GeminiClient } = await import(new URL(core, pathToFileURL(entry)));
  const send = GeminiClient.prototype.sendMessageStream;
  // Opened for writing too, so that it does not end between prompts.
  const bell = new net.Socket({ fd: fs.openSync(prompts.bell, "r+"), writable: false }).unref();
  let isSending = false;
  let laterPrompts = 0;

  GeminiClient.prototype.sendMessageStream = async function* (request, signal, firstId, ...rest) {
    // It calls itself to go on within a turn. Its experimental agent session prints events late.
    if (isSending || this.config.getAgentSessionNoninteractiveEnabled?.()) {
      return yield* send.call(this, request, signal, firstId, ...rest);
    }
    isSending = true;
    try {
      for (;;) {
        // A new id starts its loop detection, its choice of model and its hooks afresh.
        const id = laterPrompts ? `${firstId}########${laterPrompts}` : firstId;
        if (!(yield* endsInAnswer(send.call(this, request, signal, id, ...rest)))) return;
        const text = await nextPrompt(bell, prompts.file, signal).catch(giveUp);
        if (typeof text !== "string") return;
        [request, rest] = [[{ text }], []];
        laterPrompts += 1;
      }
    } finally {
      isSending = false;
    }
  };
}

// Passes the events on. After anything but a finished reply with no call, the rest is up to Gemini CLI.
async function* endsInAnswer(events) {
  let [last, hasCalls] = [undefined, false];
  for await (const event of events) {
    const message = silentStop(event, last);
    if (message) print(`${JSON.stringify({ type: "error", severity: "error", message })}\n`);
    last = event.type;
    hasCalls ||= last === "tool_call_request";
    yield event;
  }
  return last === "finished" && !hasCalls;
}

// Why the turn ends, where Gemini CLI would not say. A hook that stops it after a finished reply leaves that as the answer.
function silentStop({ type, value }, previous) {
  if (type === "context_window_will_overflow") return "the conversation does not fit in the model's context window";
  if (type === "agent_execution_stopped" && previous !== "finished") return `a hook stopped it: ${value?.reason}`;
}

async function nextPrompt(bell, file, signal) {
  const ended = new Date();
  const rung = once(bell.ref(), "data", { signal });
  print(`${JSON.stringify({ type: "moorline/waiting", timestamp: ended })}\n`);
  await rung.finally(() => bell.unref());
  const { prompt } = JSON.parse(fs.readFileSync(file, "utf8"));
  fs.unlinkSync(file);
  // A fork tells the turns of a transcript apart by their times.
  while (Date.now() === ended.getTime()) await sleep(1);
  return prompt;
}
