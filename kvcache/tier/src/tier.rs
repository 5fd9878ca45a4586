//! The interface between the daemon and a tier below DRAM.

use std::fmt::Debug;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use kvcache_core::{Fingerprint, Key, Listing, Namespace, NamespaceUsage};
use kvcache_transfer::Span;

use crate::compression::Totals;

/// A place that keeps whole blocks, and copies them to and from the DRAM pool.
///
/// A tier may lose any block at any time, but it never returns other bytes than those written under
/// that namespace and key. No method blocks the calling thread on I/O.
#[async_trait]
pub trait Tier: Debug + Send + Sync {
    fn profile(&self) -> Profile;

    fn health(&self) -> Health;

    fn usage(&self) -> Usage;

    /// How many of this namespace's blocks the tier reads at once.
    fn read_depth(&self, namespace: &Namespace) -> usize;

    /// Only a tier that stores many blocks in one object has this.
    fn packing(&self) -> Option<&dyn Packing> {
        None
    }

    /// Waits until the tier can be used. The daemon calls this once, before any method below.
    ///
    /// A local tier returns the blocks that it already has.
    async fn open(&self) -> Listing {
        Listing::default()
    }

    /// The next blocks that a local tier has gained and lost, in order. There may be more until it
    /// returns none.
    fn take_changes(&self) -> Vec<Change> {
        Vec::new()
    }

    /// Says for each key whether the tier has the block. After a failure the answer is no. A hit
    /// needs only one recurrent state, so it may also be no for those before the last yes.
    async fn contains(&self, namespace: &Namespace, keys: &[Key]) -> Vec<bool>;

    /// Counts the leading blocks of a chain that the tier has.
    async fn count_prefix(&self, namespace: &Namespace, keys: &[Key]) -> usize {
        self.contains(namespace, keys).await.into_iter().take_while(|&found| found).count()
    }

    /// Fills the block's spans. The caller must await the result before it reuses them.
    async fn read(&self, namespace: &Namespace, block: Block) -> ReadResult;

    /// Stores blocks, which come parents first, and returns a result for each. The caller must
    /// await the results before it reuses the spans.
    async fn write(&self, namespace: &Namespace, blocks: Vec<Block>) -> Vec<WriteResult>;

    /// Marks the blocks of a chain as just used, and returns those that should be written again.
    /// A tier that is busy or failing returns none.
    async fn touch(&self, namespace: &Namespace, keys: &[Key]) -> Vec<Key>;

    /// Deletes all blocks of the selected namespaces. Returns how many, or why it could not.
    async fn remove(&self, selection: &Selection) -> Result<u64, String>;
}

/// A tier that stores consecutive blocks together, in packs. It works best if it is given whole
/// runs of blocks to write and to read.
pub trait Packing: Sync {
    /// Tells the tier a prompt's keys, before it is asked for those from `from` on. It needs the
    /// earlier ones to find the pack that holds a block.
    fn note_chain(&self, namespace: &Namespace, keys: &[Key], from: usize);

    /// The key before this one, if a recent prompt had both.
    fn parent(&self, namespace: &Namespace, key: &Key) -> Option<Key>;

    /// Whether a pack starts at this block on every host.
    fn is_boundary(&self, namespace: &Namespace, key: &Key) -> bool;

    fn pack_blocks_max(&self, namespace: &Namespace) -> usize;

    /// Starts to read blocks that come in their chain's order, and of which only the first may be
    /// a boundary. The caller must await each block's result before it reuses that block's spans.
    fn start_reads(&self, namespace: &Namespace, blocks: Vec<Block>) -> Vec<PendingRead>;
}

pub type PendingRead = BoxFuture<'static, ReadResult>;

/// The fixed facts about a tier that decide how the daemon uses it.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// The tier's name in status, metrics and logs.
    pub name: &'static str,
    pub scope: Scope,
    pub eviction: Eviction,
    /// How many blocks the tier writes at once.
    pub write_depth: usize,
    /// How much [`Tier::write`] should be given at once, unless that is less than `write_depth`.
    pub write_batch_bytes: u64,
    /// How many keys [`Tier::contains`] answers in about the time that it takes for one.
    pub keys_per_query: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Only this daemon changes the tier, which reports every change, so a lookup need not ask it.
    /// Its I/O cannot be cancelled, so the daemon watches for I/O that hangs.
    Local,
    /// Other hosts change the tier too, so a lookup must ask it. It sets its own deadlines.
    Shared,
}

/// Which blocks the tier drops first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Eviction {
    /// The least recently used, so [`Tier::touch`] keeps a block for longer.
    ByLastUse,
    /// The oldest, so only writing a block again keeps it for longer.
    ByAge,
}

/// Why the tier cannot be read or written just now. A full tier can often still be read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Health {
    pub read_fault: Option<String>,
    pub write_fault: Option<String>,
}

impl Health {
    pub fn down(cause: String) -> Self {
        Self { read_fault: Some(cause.clone()), write_fault: Some(cause) }
    }

    /// The worse of the two faults, in words for an operator.
    pub fn fault(self) -> Option<String> {
        self.read_fault.or(self.write_fault.map(|cause| format!("it takes no writes: {cause}")))
    }
}

/// A shared tier leaves at zero what it does not know.
#[derive(Clone, Debug, Default)]
pub struct Usage {
    /// A directory or a URL, without credentials.
    pub location: String,
    pub capacity_bytes: u64,
    pub allocated_bytes: u64,
    pub used_bytes: u64,
    pub evicted_blocks: u64,
    pub namespaces: Vec<NamespaceUsage>,
    /// Covers the blocks that a local tier holds, or those that this daemon wrote to a shared one.
    pub compression: Totals,
}

/// A block's memory in the DRAM pool.
#[derive(Clone, Debug)]
pub struct Block {
    pub key: Key,
    /// The block before this one in its chain. Only writes use it, and a sparse block has none.
    pub parent: Option<Key>,
    /// Joined in order, these are the block's shards.
    pub spans: Vec<Span>,
}

/// Unless the result is `Read`, the block's spans hold nothing of use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadResult {
    Read,
    Absent,
    /// The bytes failed their checksum, and the tier has dropped the block.
    Corrupt,
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteResult {
    Written,
    AlreadyThere,
    /// The tier lacks the block's parent, or would evict this block first.
    Declined,
    /// Another attempt may succeed.
    Failed,
}

/// A block that a local tier has gained or lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change {
    pub key: Key,
    pub fingerprint: Fingerprint,
    pub is_present: bool,
}

#[derive(Clone, Debug)]
pub enum Selection {
    All,
    /// The namespaces with these digests.
    Namespaces(Vec<Key>),
}

impl Selection {
    pub fn includes(&self, namespace: &Namespace) -> bool {
        match self {
            Self::All => true,
            Self::Namespaces(digests) => digests.contains(&namespace.digest),
        }
    }
}
