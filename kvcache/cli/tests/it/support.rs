use std::fs::{self, File};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvcache_client::{Direction, Error, Job, Part, Search, Worker, connect_grpc};
use kvcache_core::{Key, KeyChain, Namespace, PromptPart};
use kvcache_proto::v1::{self, kv_cache_client::KvCacheClient};
use kvcache_transfer::gpu::Paths;
use kvcache_transfer::{Layout, Memory};
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use serde_json::Value;
use tempfile::TempDir;

pub const TIMEOUT: Duration = Duration::from_secs(20);

pub fn kvcache(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvcache"));
    command.args(args);
    command
}

/// What a command that must fail writes to standard error.
pub fn refusal(command: &mut Command) -> String {
    let Output { status, stderr, .. } = command.output().unwrap();
    let message = String::from_utf8(stderr).unwrap();
    assert!(matches!(status.code(), Some(1 | 2)), "{status}: {message}");
    message
}

pub fn json(command: &mut Command) -> Option<Value> {
    serde_json::from_slice(&command.arg("--json").output().unwrap().stdout).ok()
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A private folder with a daemon's socket, log and disk tier.
pub struct TestHost(TempDir);

impl TestHost {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn socket(&self) -> PathBuf {
        self.file("kvcache.sock")
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = kvcache(args);
        command.env("KVCACHE_SOCKET", self.socket());
        command
    }

    pub fn serve(&self, dram: &str) -> Process {
        self.start(&mut self.command(&["serve", "--dram", dram]))
    }

    /// Starts a daemon whose disk tier is in the [`Self::file`] "disk".
    pub fn serve_with_disk(&self, dram: &str, disk: &str, flags: &[&str]) -> Process {
        let mut serve = self.command(&["serve", "--dram", dram, "--disk-size", disk]);
        self.start(serve.args(flags).arg("--disk").arg(self.file("disk")))
    }

    /// Returns once the new daemon answers and the old one has exited successfully.
    pub fn take_over(&self, old: Process, flags: &[&str]) -> Process {
        self.replace(old, self.command(&["serve", "--takeover"]).args(flags))
    }

    pub fn replace(&self, mut old: Process, takeover: &mut Command) -> Process {
        let log = File::options().append(true).open(self.file("log")).unwrap();
        let new = Process(takeover.stderr(log).spawn().unwrap());
        eventually(|| old.0.try_wait().unwrap().is_some());
        assert!(old.0.wait().unwrap().success(), "{}", self.log());
        assert_eq!(self.number("/pid"), u64::from(new.0.id()));
        new
    }

    /// A number in the daemon's status, by a path such as `/tiers/disk/blocks`.
    pub fn number(&self, path: &str) -> u64 {
        self.status().unwrap().pointer(path).and_then(Value::as_u64).unwrap()
    }

    /// The tokens that the disk has of the model with this name.
    pub fn disk_tokens(&self, name: &str) -> u64 {
        let status = self.status().unwrap();
        let model = status["models"].as_array().unwrap().iter().find(|own| own["name"] == name);
        model.map_or(0, |model| model["disk_tokens"].as_u64().unwrap())
    }

    pub fn disk_ratio(&self) -> f64 {
        self.status().unwrap()["tiers"]["disk"]["compression_ratio"].as_f64().unwrap()
    }

    pub fn wait_for_disk(&self) {
        eventually(|| self.number("/leases") + self.number("/tiers/disk/queued_blocks") == 0);
    }

    pub fn start(&self, serve: &mut Command) -> Process {
        let log = File::create(self.file("log")).unwrap();
        let daemon = Process(serve.stderr(log).spawn().unwrap());
        eventually(|| self.status().is_some());
        daemon
    }

    /// The leading hits in DRAM, by the `Lookup` call.
    pub fn lookup(&self, keys: &[Key], repeated: bool) -> usize {
        let request =
            v1::LookupRequest { keys: keys.concat().into(), repeated, ..Default::default() };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let mut rpc = KvCacheClient::new(connect_grpc(&self.socket()).await.unwrap());
            rpc.lookup(request).await.unwrap().get_ref().hit_blocks as usize
        })
    }

    pub fn status(&self) -> Option<Value> {
        json(&mut self.command(&["status"]))
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.file("log")).unwrap()
    }
}

pub struct Process(pub Child);

impl Process {
    /// Reads one of the process's files under /proc.
    pub fn file(&self, name: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{name}", self.0.id())).unwrap()
    }

    /// The targets of the process's open descriptors.
    pub fn descriptors(&self) -> Vec<PathBuf> {
        let links = fs::read_dir(format!("/proc/{}/fd", self.0.id())).unwrap();
        links.filter_map(|link| link.ok()?.path().read_link().ok()).collect()
    }

    /// Makes the process's writes fail past this offset of any file.
    pub fn limit_files(&self, bytes: Option<u64>) {
        let limit = Rlimit { current: bytes, maximum: None };
        prlimit(Some(Pid::from_child(&self.0)), Resource::Fsize, limit).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// An engine of one rank, whose pages lie back to back.
pub struct Engine {
    pub worker: Worker,
    pub namespace: Namespace,
    part: Arc<Part>,
    memory: Arc<Memory>,
    page_bytes: usize,
}

impl Engine {
    pub fn attach(socket: &Path, pages: usize, page_bytes: usize) -> Self {
        Self::layered(socket, pages, 1, page_bytes)
    }

    pub fn layered(socket: &Path, pages: usize, layers: usize, page_bytes: usize) -> Self {
        let memory = Arc::new(Memory::anonymous(pages * page_bytes).unwrap());
        let layout = Layout::layered(&memory, layers, page_bytes / layers).unwrap();
        let threads = NonZeroUsize::new(2).unwrap();
        let worker = Worker::new(socket, "test".into(), threads).unwrap();
        Self::new(worker, memory, layout)
    }

    pub fn on_gpu(socket: &Path, paths: &Paths, pages: usize, page_bytes: usize) -> Self {
        let memory = Arc::new(Memory::on_gpu(paths.device(), pages * page_bytes).unwrap());
        let layout = Layout::layered(&memory, 1, page_bytes).unwrap();
        let worker = Worker::on_gpu(socket, "test".into(), paths.clone()).unwrap();
        Self::new(worker, memory, layout)
    }

    fn new(worker: Worker, memory: Arc<Memory>, layout: Layout) -> Self {
        let page_bytes = layout.page_bytes();
        worker.client().attached(TIMEOUT).unwrap();
        let mut digest = [0; 32];
        digest[..8].copy_from_slice(&page_bytes.to_le_bytes());
        let shard_bytes = vec![page_bytes as u32];
        let namespace = Namespace {
            digest,
            model: "m".into(),
            block_tokens: 16,
            shard_bytes,
            shard_nodes: Vec::new(),
        };
        Self { worker, namespace, part: Part::chained(0, layout), memory, page_bytes }
    }

    pub fn keys(&self, prompt: u32, blocks: usize) -> Vec<Key> {
        let mut chain = KeyChain::new(self.namespace.digest, NonZeroUsize::MIN, Vec::new());
        chain.extend(&vec![prompt; blocks]);
        chain.keys().to_vec()
    }

    /// Block `i` is in page `i`.
    pub fn job(&self, direction: Direction, keys: &[Key], blocks: std::ops::Range<usize>) -> Job {
        Job {
            id: blocks.start as u64,
            is_write_back: false,
            direction,
            namespace: self.namespace.clone(),
            part: Arc::clone(&self.part),
            parent: blocks.start.checked_sub(1).map_or(self.namespace.digest, |last| keys[last]),
            keys: keys[blocks.clone()].to_vec(),
            pages: blocks.map(|block| block as u32).collect(),
            after: None,
        }
    }

    /// Another model, with blocks of the same size.
    pub fn named(mut self, model: &str) -> Self {
        self.namespace.digest[8..][..model.len()].copy_from_slice(model.as_bytes());
        self.namespace.model = model.into();
        self
    }

    /// The leading hits in any tier.
    pub fn search(&self, keys: &[Key]) -> Result<usize, Error> {
        let block_tokens = self.namespace.block_tokens.try_into().unwrap();
        let parts = &[PromptPart::chain(keys, block_tokens)];
        let namespaces = std::slice::from_ref(&self.namespace);
        let search = Search { parts, namespaces, ..Search::default() };
        let hit = self.worker.client().search(&search).wait(TIMEOUT);
        Ok(hit.unwrap()?.blocks[0])
    }

    /// Waits for a session with the daemon that is there now.
    pub fn reattach(&self) {
        eventually(|| self.search(&[]).is_ok());
    }

    pub fn fill(&self, keys: &[Key]) {
        self.memory.upload(0, &self.contents(keys)).unwrap();
    }

    pub fn store(&self, keys: &[Key]) -> Result<usize, Error> {
        self.fill(keys);
        self.run(self.job(Direction::Store, keys, 0..keys.len()))
    }

    /// Also checks the bytes that arrive.
    pub fn load(&self, keys: &[Key]) -> Result<usize, Error> {
        self.wipe();
        let blocks = self.run(self.job(Direction::Load, keys, 0..keys.len()))?;
        self.assert_holds(&keys[..blocks]);
        Ok(blocks)
    }

    pub fn wipe(&self) {
        self.memory.upload(0, &vec![0; self.memory.size()]).unwrap();
    }

    pub fn assert_holds(&self, keys: &[Key]) {
        let found = self.memory.download(0, keys.len() * self.page_bytes).unwrap();
        assert!(found == self.contents(keys), "a load brought the wrong bytes");
    }

    pub fn run(&self, job: Job) -> Result<usize, Error> {
        self.worker.submit([job]);
        self.worker.take_outcomes(TIMEOUT).pop().unwrap().blocks
    }

    pub fn contents(&self, keys: &[Key]) -> Vec<u8> {
        keys.iter().map(|key| key.repeat(self.page_bytes / key.len())).collect::<Vec<_>>().concat()
    }
}
