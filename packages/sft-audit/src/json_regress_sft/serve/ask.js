"use strict";
// What both served pages use to talk to the server.
const message = document.getElementById("message");

function say(text, tone = "") {
  message.textContent = text;
  message.className = tone;
  if (text) message.scrollIntoView({ block: "nearest" });
}

// The server's answer, or undefined once the page has said why there is none.
async function ask(path, query, request) {
  const given = Object.entries(query).filter(([, value]) => value !== undefined);
  let answer;
  try {
    answer = await (await fetch(`${path}?${new URLSearchParams(given)}`, request)).json();
  } catch {
    answer = { error: "The server did not answer. Is json-regress sft serve still running?" };
  }
  if (!answer.error) return answer;
  say(answer.error, "bad");
}
