// The page's entry point. It connects the controls to the modes, the call and the server's state.

import { stopAll } from "./activity.js";
import { Call } from "./call.js";
import { acceptFiles, bindComposer, clearDraft, draft, removeFromDraft, restoreDraft } from "./composer.js";
import { $, element, moveFocusFrom } from "./dom.js";
import { dataUrl } from "./encoding.js";
import { runExchange } from "./exchange.js";
import { clearHistory } from "./history.js";
import { clearLog, showError, showLatest } from "./log.js";
import { CHAT, MODES, SPEAK, TRANSCRIBE } from "./modes.js";
import { unlockSound } from "./player.js";
import { showQuestion } from "./question.js";
import { checkServer, problem, watchServer } from "./server.js";
import { can, loadVoices, setAbilities } from "./settings.js";
import { bindTalk } from "./talk.js";
import { clearTimeline, showStages } from "./timeline.js";

let mode, call;

function showControls() {
  const listens = mode === TRANSCRIBE;
  const speaks = mode === CHAT && can("chat-audio-out");
  const hears = can(mode?.microphone);
  for (const button of $("modes").children) button.ariaPressed = button.textContent === mode?.name;
  $("text").placeholder = call ? "Speak, or type here." : (mode?.hint ?? "");
  $("hint").textContent = call ? "Just speak." : mode === CHAT && hears ? "Type a message, or start a call and just speak." : (mode?.hint ?? "");
  $("text").hidden = $("send").hidden = listens;
  $("call").hidden = !hears;
  $("call").textContent = listens ? (call ? "End captions" : "Live captions") : call ? "End call" : "Call";
  $("call").classList.toggle("active", Boolean(call));
  $("mute").hidden = $("call-state").hidden = !call;
  $("talk").hidden = !hears || Boolean(call);
  $("aloud-label").hidden = !speaks;
  $("voice").hidden = $("voice").length < 2 || !(speaks || mode === SPEAK);
  acceptFiles(listens ? "recording" : can(mode?.picture) ? "picture" : undefined);
}

function choose(chosen) {
  if (chosen !== mode) call?.end();
  mode = chosen;
  showControls();
}

function showModel({ id, abilities, stages }) {
  setAbilities(abilities);
  $("model").textContent = id;
  document.title = `${id} · omnistage`;
  showStages(stages);
  const modes = MODES.filter(({ needs, picture }) => can(needs) || can(picture)); // some models only edit
  if (modes.map(({ name }) => name).join("") !== $("modes").textContent) {
    $("modes").replaceChildren(...modes.map((each) => element("button", { onclick: () => choose(each) }, each.name)));
  }
  $("modes").hidden = modes.length < 2;
  choose(modes.includes(mode) ? mode : modes[0]);
  if (!mode) throw new Error("This model is not ready, or has no route that this page can use.");
  loadVoices().then(showControls);
}

async function send(message, chosen = mode) {
  unlockSound();
  removeFromDraft(message);
  if (!call || chosen !== CHAT || message.recording) {
    return runExchange(chosen.run, message, { onFailure: () => restoreDraft(message), onRetry: () => send(message, chosen) });
  }
  const current = call;
  showQuestion(message);
  current.ask({ text: message.text, image: message.picture && (await dataUrl(message.picture)) });
}

async function submit() {
  unlockSound();
  if (!mode) await checkServer();
  if (!mode) return showError(`Your message was not sent. ${problem()}`);
  const message = draft();
  if (mode !== TRANSCRIBE && (message.text || (message.picture && mode === CHAT))) send(message);
}

function startCall() {
  const chosen = mode;
  unlockSound();
  stopAll();
  showLatest();
  $("mute").ariaPressed = false;
  call = new Call({
    onlyTranscribe: mode === TRANSCRIBE,
    onEnd(failure) {
      call = undefined;
      moveFocusFrom($("mute"));
      showControls();
      if (!failure) return;
      const notice = showError(failure);
      notice.addButton("Call again", () => {
        notice.remove();
        choose(chosen);
        if (!call) startCall();
      });
      checkServer();
    },
  });
  showControls();
}

function newConversation() {
  call?.end();
  stopAll();
  clearHistory();
  clearLog();
  clearDraft();
  clearTimeline();
  moveFocusFrom($("new"));
}

bindComposer({ onSubmit: submit, onRecording: (recording) => send({ recording }) });
bindTalk((recording) => send({ recording, picture: draft().picture }));
$("new").onclick = newConversation;
$("stop").onclick = stopAll;
$("call").onclick = () => (call ? call.end() : startCall());
$("mute").onclick = () => {
  const muted = $("mute").ariaPressed !== "true";
  $("mute").ariaPressed = muted;
  call.mute(muted);
};
$("voice").onchange = $("aloud").onchange = () => call?.sendSettings();
addEventListener("keydown", ({ key, isComposing }) => {
  if (key === "Escape" && !isComposing && !$("key-dialog").open) stopAll();
});
addEventListener("pagehide", () => {
  call?.end();
  stopAll(); // this cancels a video that nobody will see
});
watchServer(showModel);
