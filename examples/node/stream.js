// Streams an answer, and resumes it on the next router if one is lost. Needs only the .proto files.
//   npm install && node stream.js "Tell me a story." 127.0.0.1:50051 [MORE ROUTERS]
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";

const [prompt, ...targets] = process.argv.slice(2);
const includeDirs = [fileURLToPath(new URL("../../protos", import.meta.url))];
const protos = loader.loadSync("tokenway/v1/inference.proto", { includeDirs, oneofs: true });
const { InferenceService } = grpc.loadPackageDefinition(protos).tokenway.v1;

const request = {
  chat: { messages: [{ role: "user", content: prompt }] },
  sampling: { seed: 1 },
  stopping: { maxTokens: 100 },
};
// A proxy reports a cut stream as INTERNAL or CANCELLED.
const cutOff = [grpc.status.UNAVAILABLE, grpc.status.INTERNAL, grpc.status.CANCELLED];

async function streamFrom(target) {
  const client = new InferenceService(target, grpc.credentials.createInsecure());
  try {
    for await (const { event, started, delta } of client.generate(request)) {
      if (event === "started") request.resume = { tokenIds: [], ...request.resume, state: started.resumeState };
      if (event === "finished") return true;
      if (event !== "delta") continue;
      process.stdout.write(delta.text ?? "");
      request.resume.tokenIds.push(...(delta.tokenIds ?? []));
      if (delta.resumeState?.length) request.resume.state = delta.resumeState;
    }
  } catch (error) {
    if (!cutOff.includes(error.code)) throw error;
  } finally {
    client.close();
  }
  return false;
}

for (let attempt = 0; !(await streamFrom(targets[attempt % targets.length])); attempt++) {
  if (attempt === 20) throw new Error("no router answers");
  await sleep(50 * attempt);
}
console.log();
