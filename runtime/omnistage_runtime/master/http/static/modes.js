// What the page can ask of a model over HTTP: chat, speech, transcription, images and video.
// `needs`, `microphone` and `picture` name abilities that `GET /v1/models` lists.

import { form, readBlob, readJson, request } from "./api.js";
import { dataUrl, fromBase64 } from "./encoding.js";
import { chatMessages, remember } from "./history.js";
import { showTranscript } from "./question.js";
import { checkServer } from "./server.js";
import { answersAloud, can, voice } from "./settings.js";

const VIDEO_POLL_MS = 1000;

export const CHAT = { name: "Chat", needs: "chat", run: chat, hint: "Ask something.", microphone: "chat-audio-in", picture: "chat-image-in" };
export const SPEAK = { name: "Read aloud", needs: "speech", run: speak, hint: "Type something to hear it." };
export const TRANSCRIBE = { name: "Transcribe", needs: "transcription", run: transcribe, hint: "Talk, or choose a recording.", microphone: "transcription" };
export const MODES = [
  CHAT,
  SPEAK,
  TRANSCRIBE,
  { name: "Draw", needs: "image", run: generateImage, hint: "Describe a picture.", picture: "image-edit" },
  { name: "Video", needs: "video", run: generateVideo, hint: "Describe a scene.", picture: "video" },
];

/** Returns the answer's `finish_reason`. */
async function chat(exchange, { text, recording, picture }) {
  const { answer } = exchange;
  const question = { text, image: picture && (await dataUrl(picture)), audio: recording && (await dataUrl(recording)) };
  const body = { messages: chatMessages(question), stream: true };
  if (answersAloud()) Object.assign(body, { modalities: ["text", "audio"], audio: { voice: voice(), format: "pcm16" } });
  exchange.signal.throwIfAborted();
  remember([question], answer);
  let captioning, reason;
  for await (const { choices } of exchange.stream("v1/chat/completions", body)) {
    for (const { delta, finish_reason } of choices) {
      answer.write(delta.content || delta.audio?.transcript);
      answer.play(delta.audio?.data);
      reason ??= finish_reason;
    }
    // Transcribe only once the response has started, so that the transcription does not delay it.
    if (recording && can("transcription")) captioning ??= caption(exchange.question, question, recording);
  }
  return reason;
}

/** Shows a recording's transcript, and puts it in the history in place of the recording. */
async function caption(bubble, question, file) {
  const { text } = await request("v1/audio/transcriptions", form({ file })).then(readJson).catch(() => ({}));
  if (!text) return;
  showTranscript(bubble, text);
  Object.assign(question, { text, audio: undefined });
}

async function speak(exchange, { text }) {
  const body = { input: text, voice: voice(), response_format: "pcm", stream_format: "sse" };
  for await (const { audio } of exchange.stream("v1/audio/speech", body)) exchange.answer.play(audio);
}

async function transcribe(exchange, { recording }) {
  const body = form({ file: recording, stream: true });
  for await (const { delta } of exchange.stream("v1/audio/transcriptions", body)) exchange.answer.write(delta);
}

async function generateImage(exchange, { text: prompt, picture: image }) {
  const [path, body] = image ? ["edits", form({ prompt, image })] : ["generations", { prompt }];
  const { data } = await readJson(await exchange.request(`v1/images/${path}`, body));
  if (data[0].finish_reason === "content_filter") throw new Error("The safety checker withheld this image.");
  exchange.answer.showPicture(new Blob([fromBase64(data[0].b64_json)], { type: "image/png" }), prompt);
}

async function generateVideo(exchange, { text: prompt, picture }) {
  const { answer, signal } = exchange;
  // After Stop, a response that is on its way is still read, for the id of the job to cancel.
  // If the master is holding the request instead, aborting it makes the master drop the job.
  const creating = new AbortController();
  signal.addEventListener("abort", () => setTimeout(() => creating.abort(), VIDEO_POLL_MS));
  const body = form({ prompt, ...(picture && { input_reference: picture }) });
  let job = await readJson(await request("v1/videos", body, { signal: creating.signal }));
  const path = `v1/videos/${encodeURIComponent(job.id)}`;
  const cancel = () => request(path, undefined, { method: "DELETE", keepalive: true }).catch(() => {});
  if (signal.aborted) return cancel();
  signal.addEventListener("abort", cancel);
  while (job.status !== "completed") {
    if (job.status === "failed") throw new Error(job.error.message);
    answer.progress = job.status === "queued" ? "Queued…" : `${job.progress}% done`;
    await new Promise((resolve) => setTimeout(resolve, VIDEO_POLL_MS));
    try {
      job = await readJson(await exchange.request(path));
    } catch (error) {
      if (!error.isTransient) throw error;
      checkServer(); // the job runs on, so a failed poll is only repeated
    }
  }
  answer.showVideo(await readBlob(await exchange.request(`${path}/content`)), prompt);
}
