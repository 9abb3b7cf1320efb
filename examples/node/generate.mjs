// Streams the continuation of a prompt, with a client made from inference.proto alone.
//
//   npm ci && node generate.mjs "The capital of France is"
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const proto = fileURLToPath(new URL("../../proto/ftcluster/v1/inference.proto", import.meta.url));
const definition = protoLoader.loadSync(proto, { defaults: true, enums: String });
const { Inference } = grpc.loadPackageDefinition(definition).ftcluster.v1;

const address = process.env.FT_ADDRESS ?? "127.0.0.1:8001";
const client = new Inference(address, grpc.credentials.createInsecure());
const metadata = new grpc.Metadata();
if (process.env.FT_API_KEY) metadata.set("authorization", `Bearer ${process.env.FT_API_KEY}`);

const request = { prompt: process.argv[2] ?? "The capital of France is", maxNewTokens: 16 };
try {
  for await (const response of client.generateStream(request, metadata)) {
    process.stdout.write(response.outputs[0].text);
  }
  process.stdout.write("\n");
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  client.close();
}
