// Runs the example against the real cluster that with-cluster provides.
import assert from "node:assert/strict";
import { execFileSync, spawn, type ChildProcess } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { createInterface } from "node:readline";
import { after, test } from "node:test";
import { fileURLToPath } from "node:url";
import { isDeepStrictEqual } from "node:util";

const { WATCHGATE_TEST_BINARY: binary = "", WATCHGATE_TEST_KUBECONFIG: kubeconfig = "" } = process.env;
assert(binary && kubeconfig, "run this under with-cluster");

const example = fileURLToPath(new URL("watch.js", import.meta.url));
const scratch = mkdtempSync(`${tmpdir()}/watchgate-`);
const children: ChildProcess[] = [];
const timeout = 120_000;
after(() => {
  children.forEach((child) => child.kill("SIGKILL"));
  rmSync(scratch, { recursive: true });
});

function start(program: string, ...args: string[]) {
  const child = spawn(program, args, { env: {} });
  children.push(child);
  return child;
}

async function startGateway(listen = "127.0.0.1:0") {
  const child = start(binary, "serve", "--kubeconfig", kubeconfig, "--listen", listen, "--log-format", "json");
  for await (const line of createInterface(child.stderr)) {
    const { message, address } = JSON.parse(line);
    if (message === "listening") return { child, address: address as string };
  }
  throw new Error("the gateway did not start");
}

function kubectl(args: string, manifest?: object) {
  const flags = ["--kubeconfig", kubeconfig, "--cache-dir", scratch];
  return execFileSync("kubectl", [...flags, ...args.split(" ")], { input: JSON.stringify(manifest), maxBuffer: 1 << 26 });
}

test("the example mirrors the cluster, also across a restart of the gateway", { timeout }, async () => {
  const namespace = `typescript-${process.pid}`;
  const create = (name: string, value: string) =>
    kubectl(`create --raw /api/v1/namespaces/${namespace}/configmaps -f -`, { metadata: { name }, data: { value } });
  kubectl(`create namespace ${namespace}`);
  create("kept", "1");
  create("doomed", "1");

  const gateway = await startGateway();
  const watcher = start(process.execPath, example, gateway.address, "configmaps", namespace);
  const states = createInterface(watcher.stdout)[Symbol.asyncIterator]();
  async function converges(...names: string[]) {
    const { items } = JSON.parse(kubectl(`get configmaps -n ${namespace} -o json --show-managed-fields`).toString());
    assert.deepEqual(items.map((item: any) => item.metadata.name), names);
    const expected = Object.fromEntries(items.map((item: any) => [`${namespace}/${item.metadata.name}`, item]));
    for (let state = await states.next(); !state.done; state = await states.next()) {
      if (isDeepStrictEqual(JSON.parse(state.value), expected)) return;
    }
    assert.fail("the example exited");
  }
  await converges("doomed", "kept");

  // JSON takes six bytes for each "<", so this comes in fragments.
  create("large", "<".repeat(1_000_000));
  await converges("doomed", "kept", "large");
  kubectl(`delete configmap large -n ${namespace}`);
  kubectl(`label configmap kept -n ${namespace} changed=yes`);
  await converges("doomed", "kept");

  gateway.child.kill("SIGKILL");
  await once(gateway.child, "exit");
  kubectl(`delete configmap doomed -n ${namespace}`);
  create("new", "1");
  await startGateway(gateway.address);
  await converges("kept", "new");
});

test("an error that will not pass ends the example", { timeout }, async () => {
  const watcher = start(process.execPath, example, (await startGateway()).address, "nonesuch");
  const [output, [code]] = await Promise.all([watcher.stderr.toArray(), once(watcher, "exit")]);
  assert.equal(code, 1);
  assert.match(output.join(""), /NOT_FOUND.*nonesuch/);
});
