// Mirrors a kind as docs/protocol.md describes: node dist/watch.js ADDRESS RESOURCE [NAMESPACE]
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { credentials, loadPackageDefinition, status, type ServiceError } from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";
import type { ProtoGrpcType } from "./generated/watch_service.js";
import type { WatchResponse__Output } from "./generated/watchgate/v1/WatchResponse.js";

const [address, resource, namespace] = process.argv.slice(2);
const includeDirs = [fileURLToPath(new URL("../../../proto", import.meta.url))];
const protos = loadSync("watchgate/v1/watch_service.proto", { includeDirs, defaults: true, oneofs: true, enums: String });
const { WatchService } = (loadPackageDefinition(protos) as unknown as ProtoGrpcType).watchgate.v1;
const fatal = [status.INVALID_ARGUMENT, status.NOT_FOUND, status.PERMISSION_DENIED, status.UNAUTHENTICATED, status.RESOURCE_EXHAUSTED, status.UNIMPLEMENTED];

let objects = new Map<string, unknown>(), cursor = "", waitForKind = false;
for (let failures = 0; ; await sleep(Math.min(50 * 2 ** failures++, 5000) * (1 - Math.random() / 2))) {
  const client = new WatchService(address, credentials.createInsecure(), { "grpc.use_local_subchannel_pool": 1 });
  const stream = client.watch({ query: { resource, namespace }, cursor, waitForKind });
  const silence = setTimeout(() => stream.cancel(), 25_000);
  let snapshot: typeof objects | undefined, fragments = "";
  try {
    for await (const response of stream as AsyncIterable<WatchResponse__Output>) {
      for (const event of response.events) {
        const object = event.added ?? event.modified ?? event.deleted?.object;
        if (event.snapshot) [snapshot, fragments, waitForKind] = [new Map(), "", true];
        if (event.fragment) fragments += event.fragment.json;
        if (object) {
          const key = `${object.namespace}/${object.name}`;
          if (event.deleted) objects.delete(key);
          else (snapshot ?? objects).set(key, JSON.parse(fragments || object.json));
          fragments = "";
        }
        if (event.synced) [objects, snapshot, failures] = [snapshot ?? objects, undefined, 0];
        if (event.condition) console.error(event.condition.state, event.condition.reason);
        if (event.condition?.reason === "UNKNOWN_KIND") objects.clear();
        else if (snapshot || !(object || event.synced)) continue;
        console.log(JSON.stringify(Object.fromEntries(objects))); // Your code goes here.
      }
      cursor = response.cursor;
      silence.refresh();
    }
  } catch (error) {
    const { code, message } = error as Partial<ServiceError>;
    if (code === undefined || fatal.includes(code)) throw error;
    console.error("STATE_STALE", message);
  }
  clearTimeout(silence);
  client.close();
}
