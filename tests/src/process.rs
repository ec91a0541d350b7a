//! Child processes and folders that do not outlive their owner, even if that is killed.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    io::Write,
    net::TcpListener,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};

/// Finds one of the pinned tools. A missing one is a failure, never a reason to skip.
pub fn tool(name: &str) -> PathBuf {
    let tools = Path::new(env!("CARGO_MANIFEST_DIR")).join("../.tools");
    let installed = ["conda/bin", "etcd"].map(|folder| tools.join(folder));
    let folders = env::var_os("KUBEBUILDER_ASSETS").map(PathBuf::from).into_iter().chain(installed);
    let found = folders.map(|folder| folder.join(name)).find(|path| path.exists());
    found.unwrap_or_else(|| panic!("{name} is missing: run `make programs`"))
}

/// A command that cannot find the user's own cluster, settings or proxy.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        let prefixes = ["KUBECONFIG", "KUBERNETES_", "WATCHGATE_", "OTEL_", "ETCD"];
        if prefixes.iter().any(|prefix| upper.starts_with(prefix)) || upper.ends_with("_PROXY") {
            command.env_remove(name);
        }
    }
    command.env("HOME", "/nonexistent").stdin(Stdio::null());
    command
}

/// A port below the ephemeral range, so that no outgoing connection takes it meanwhile.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| fastrand::u32(..20_000).into());
    let candidate = || 10_000 + (NEXT.fetch_add(1, Ordering::Relaxed) % 20_000) as u16;
    let mut candidates = std::iter::repeat_with(candidate).take(20_000);
    candidates.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).expect("no free port")
}

/// A shell that runs a clean-up when this process dies without having dropped the guard. A static,
/// such as the shared cluster, is never dropped.
struct Guard(Child);

impl Guard {
    fn new(clean_up: &str, argument: impl AsRef<OsStr>) -> Self {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("read -r _ || {{ {clean_up}; }}"), "sh"]).arg(argument);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Self(shell.process_group(0).spawn().unwrap())
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.stdin.take().map(|mut pipe| pipe.write_all(b"\n"));
        self.0.wait().ok();
    }
}

/// A temporary folder.
pub struct Scratch {
    folder: tempfile::TempDir,
    _guard: Guard,
}

impl Default for Scratch {
    fn default() -> Self {
        let folder = tempfile::Builder::new().prefix("watchgate-").tempdir().unwrap();
        // The pause lets the processes that write there be killed first.
        Self { _guard: Guard::new(r#"sleep 1; rm -rf "$1""#, folder.path()), folder }
    }
}

impl Scratch {
    pub fn path(&self, name: &str) -> String {
        self.folder.path().join(name).to_str().unwrap().into()
    }

    /// Replaces a file atomically, and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let (staged, path) = (self.path(&format!("{name}.new")), self.path(name));
        fs::write(&staged, content).unwrap();
        fs::rename(staged, &path).unwrap();
        path
    }
}

/// A child whose output goes to a file. Dropping it kills it.
pub struct Process {
    child: Child,
    guard: Option<Guard>,
    log: String,
}

impl Process {
    pub fn spawn(command: &mut Command, log: String) -> Self {
        let file = File::create(&log).unwrap();
        command.stdout(file.try_clone().unwrap()).stderr(file).process_group(0);
        let child =
            command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        Self { guard: Some(Guard::new(r#"kill -9 "$1""#, child.id().to_string())), child, log }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        assert!(self.guard.is_some(), "the process has ended");
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().unwrap();
        // Its id is free for reuse now.
        self.guard.take_if(|_| status.is_some());
        status
    }

    pub fn assert_running(&mut self) {
        assert_eq!(self.exit_status(), None, "it exited:\n{}", self.log());
    }

    pub fn kill(&mut self) {
        self.child.kill().ok();
        self.guard = None;
        self.child.wait().ok();
    }

    /// User and system time so far. This and the other measurements need Linux.
    pub fn cpu(&self) -> Duration {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.id())).unwrap();
        let fields = stat.rsplit_once(')').unwrap().1.split_whitespace();
        let ticks: u64 = fields.skip(11).take(2).map(|field| field.parse::<u64>().unwrap()).sum();
        Duration::from_secs(ticks) / rustix::param::clock_ticks_per_second() as u32
    }

    pub fn resident_bytes(&self) -> usize {
        self.status("VmRSS:") * 1024
    }

    /// The most that was resident since the last call.
    pub fn take_peak_bytes(&self) -> usize {
        let peak = self.status("VmHWM:") * 1024;
        fs::write(format!("/proc/{}/clear_refs", self.id()), "5").unwrap();
        peak
    }

    pub fn open_files(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap().count()
    }

    pub fn open_sockets(&self) -> usize {
        let files = fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap();
        let targets = files.filter_map(|file| fs::read_link(file.ok()?.path()).ok());
        targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
    }

    fn status(&self, name: &str) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        value.split_whitespace().next().unwrap().parse().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
