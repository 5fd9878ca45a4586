//! The promises of the `Tier` trait. A line at the end of this file runs the tests on each tier.
//!
//! The network stores need a server. `make test-rust` starts them, and names them in variables.
#![cfg(test)]

use std::sync::Arc;

use kvcache_core::{ByteSize, Key, Listing, Namespace};
use kvcache_tier::{
    Block, Health, ReadResult, Scope, Selection, Settings, Tier, WriteResult, disk, remote,
};
use kvcache_transfer::{Memory, Span, spans};
use tempfile::TempDir;

/// An open tier, and two namespaces that no other test uses.
struct Fixture {
    tier: Box<dyn Tier>,
    listing: Listing,
    settings: Settings,
    namespaces: [Namespace; 2],
    _folder: TempDir,
}

impl Fixture {
    async fn open(settings: impl Fn(&TempDir) -> Settings) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let settings = settings(&folder);
        let tier = kvcache_tier::create(&settings, &[]).unwrap();
        // The first size suits direct I/O, and the second does not.
        let namespaces = [vec![8192, 4096], vec![1000]].map(|shard_bytes| Namespace {
            digest: rand::random(),
            model: "model".into(),
            block_tokens: 16,
            shard_bytes,
            shard_nodes: Vec::new(),
        });
        Self { listing: tier.open().await, tier, settings, namespaces, _folder: folder }
    }

    /// Writes a new chain, and returns its keys.
    async fn write_chain(&self, namespace: &Namespace, blocks: usize) -> Vec<Key> {
        let keys = Vec::from_iter((0..blocks).map(|_| rand::random()));
        let results = self.tier.write(namespace, chain(namespace, &keys)).await;
        assert_eq!(results, vec![WriteResult::Written; blocks]);
        keys
    }

    /// Also checks the bytes of a block that was read.
    async fn read(&self, namespace: &Namespace, key: &Key) -> ReadResult {
        let block = block(namespace, key, None, &vec![0; namespace.block_bytes() as usize]);
        let result = self.tier.read(namespace, block.clone()).await;
        let mut bytes = Vec::new();
        spans::gather(&block.spans, &mut bytes);
        assert!(result != ReadResult::Read || bytes == contents(namespace, key));
        result
    }
}

fn contents(namespace: &Namespace, key: &Key) -> Vec<u8> {
    (0..namespace.block_bytes() as usize).map(|at| key[at % 32] ^ (at / 32) as u8).collect()
}

/// Each shard is in memory of its own, as it may be in the pool.
fn block(namespace: &Namespace, key: &Key, parent: Option<Key>, bytes: &[u8]) -> Block {
    let span = |&len: &u32| {
        let len = len as usize;
        Span { memory: Arc::new(Memory::anonymous(len).unwrap()), offset: 0, len }
    };
    let spans: Vec<_> = namespace.shard_bytes.iter().map(span).collect();
    spans::scatter(bytes, &spans);
    Block { key: *key, parent, spans }
}

fn chain(namespace: &Namespace, keys: &[Key]) -> Vec<Block> {
    let parents = std::iter::once(None).chain(keys.iter().copied().map(Some));
    let blocks = keys.iter().zip(parents);
    blocks.map(|(key, parent)| block(namespace, key, parent, &contents(namespace, key))).collect()
}

async fn a_read_returns_exactly_what_was_written(fixture: Fixture) {
    for namespace in &fixture.namespaces {
        for key in fixture.write_chain(namespace, 20).await {
            assert_eq!(fixture.read(namespace, &key).await, ReadResult::Read);
        }
    }
    assert_eq!(fixture.tier.health(), Health::default());
}

async fn a_block_is_absent_under_another_key_or_namespace(fixture: Fixture) {
    let [namespace, _] = &fixture.namespaces;
    let written = fixture.write_chain(namespace, 1).await[0];
    let other = Namespace { digest: rand::random(), ..namespace.clone() };
    for (namespace, key) in [(namespace, rand::random()), (&other, written)] {
        assert_eq!(fixture.tier.contains(namespace, &[key]).await, [false]);
        assert_eq!(fixture.read(namespace, &key).await, ReadResult::Absent);
    }
    assert_eq!(fixture.tier.health(), Health::default());
}

async fn a_block_of_another_size_is_never_returned(fixture: Fixture) {
    let [namespace, _] = &fixture.namespaces;
    let key = fixture.write_chain(namespace, 1).await[0];
    let smaller = Namespace { shard_bytes: vec![8192], ..namespace.clone() };
    let result = fixture.read(&smaller, &key).await;
    assert!([ReadResult::Absent, ReadResult::Corrupt].contains(&result), "{result:?}");
}

async fn queries_and_touches_tell_the_stored_prefix_from_the_rest(fixture: Fixture) {
    let (tier, [namespace, _]) = (&fixture.tier, &fixture.namespaces);
    let mut keys = fixture.write_chain(namespace, 37).await;
    assert_eq!(tier.touch(namespace, &keys).await, [[0; 32]; 0]);
    keys.extend((37..100).map(|_| rand::random::<Key>()));
    assert_eq!(tier.contains(namespace, &keys).await, Vec::from_iter((0..100).map(|at| at < 37)));
    for (asked, expected) in [(0..100, 37), (0..37, 37), (30..100, 7), (37..100, 0), (0..0, 0)] {
        assert_eq!(tier.count_prefix(namespace, &keys[asked]).await, expected);
    }
    assert_eq!(tier.touch(namespace, &keys).await, keys[37..]);
}

async fn writing_a_block_again_keeps_it(fixture: Fixture) {
    let [namespace, _] = &fixture.namespaces;
    let keys = fixture.write_chain(namespace, 2).await;
    for result in fixture.tier.write(namespace, chain(namespace, &keys)).await {
        assert!([WriteResult::Written, WriteResult::AlreadyThere].contains(&result), "{result:?}");
    }
    assert_eq!(fixture.read(namespace, &keys[1]).await, ReadResult::Read);
}

async fn a_block_without_its_parent_is_either_declined_or_readable(fixture: Fixture) {
    let [namespace, _] = &fixture.namespaces;
    let keys = [rand::random(), rand::random()];
    let results = fixture.tier.write(namespace, chain(namespace, &keys).split_off(1)).await;
    let outcome = (results[0], fixture.read(namespace, &keys[1]).await);
    let allowed =
        [(WriteResult::Declined, ReadResult::Absent), (WriteResult::Written, ReadResult::Read)];
    assert!(allowed.contains(&outcome), "{outcome:?}");
}

async fn removing_a_namespace_leaves_the_others(fixture: Fixture) {
    let [removed, kept] = &fixture.namespaces;
    let (gone, there) = (fixture.write_chain(removed, 5).await, fixture.write_chain(kept, 3).await);
    assert_eq!(fixture.tier.remove(&Selection::Namespaces(vec![removed.digest])).await, Ok(5));
    assert_eq!(fixture.tier.contains(removed, &gone).await, [false; 5]);
    assert_eq!(fixture.read(kept, &there[2]).await, ReadResult::Read);
}

async fn blocks_outlive_the_daemon_that_wrote_them(mut fixture: Fixture) {
    let namespace = fixture.namespaces[0].clone();
    let keys = fixture.write_chain(&namespace, 4).await;
    // As in a takeover, the successor is created while the first is still open.
    let previous = std::slice::from_ref(&fixture.settings);
    fixture.tier = kvcache_tier::create(&fixture.settings, previous).unwrap();
    let listing = fixture.tier.open().await;
    for key in &keys {
        assert_eq!(fixture.read(&namespace, key).await, ReadResult::Read);
        let is_local = fixture.tier.profile().scope == Scope::Local;
        assert_eq!(listing.contains(namespace.fingerprint(key)), is_local);
    }
}

/// A shared tier has no listing, and must report no change.
async fn a_local_tiers_changes_keep_its_listing_exact(mut fixture: Fixture) {
    let ([large, small], mut written) = (fixture.namespaces.clone(), Vec::new());
    let is_local = fixture.tier.profile().scope == Scope::Local;
    // This is more than the disk holds, so it evicts.
    for namespace in [&small, &large, &large, &large, &large, &small] {
        written.push((namespace, fixture.write_chain(namespace, 25).await));
    }
    for removed in [None, Some(large.digest)] {
        fixture.tier.remove(&Selection::Namespaces(Vec::from_iter(removed))).await.unwrap();
        let changes = std::iter::repeat_with(|| fixture.tier.take_changes());
        for change in Vec::from_iter(changes.take_while(|some| !some.is_empty()).flatten()) {
            match change.is_present {
                true => fixture.listing.insert(change.fingerprint),
                false => fixture.listing.remove(change.fingerprint),
            }
        }
        for (namespace, keys) in &written {
            for (key, is_there) in keys.iter().zip(fixture.tier.contains(namespace, keys).await) {
                assert_eq!(
                    fixture.listing.contains(namespace.fingerprint(key)),
                    is_local && is_there
                );
            }
        }
    }
    assert_eq!(fixture.tier.usage().evicted_blocks > 0, is_local);
}

fn on_disk(io: disk::Io) -> impl Fn(&TempDir) -> Settings {
    move |folder| {
        let (folder, compression) = (folder.path().into(), Default::default());
        Settings::Disk(disk::Settings { folder, size: ByteSize(1 << 20), io, compression })
    }
}

fn in_store(variable: &str) -> impl Fn(&TempDir) -> Settings {
    move |_| {
        let address = std::env::var(variable).expect(variable).parse().unwrap();
        Settings::Remote(remote::Settings {
            address,
            size: None,
            connections: None,
            timeout: 20 * remote::DEFAULT_TIMEOUT,
            compression: Default::default(),
        })
    }
}

fn in_folder(folder: &TempDir) -> Settings {
    Settings::Remote(remote::Settings {
        address: format!("file://{}", folder.path().display()).parse().unwrap(),
        size: Some(ByteSize(16 << 20)),
        connections: None,
        timeout: 20 * remote::DEFAULT_TIMEOUT,
        compression: Default::default(),
    })
}

macro_rules! contract {
    ($tier:ident, $settings:expr $(, $attribute:meta)?) => {
        mod $tier {
            use super::*;

            contract!(@tests $settings, [$($attribute)?],
                a_read_returns_exactly_what_was_written
                a_block_is_absent_under_another_key_or_namespace
                a_block_of_another_size_is_never_returned
                queries_and_touches_tell_the_stored_prefix_from_the_rest
                writing_a_block_again_keeps_it
                a_block_without_its_parent_is_either_declined_or_readable
                removing_a_namespace_leaves_the_others
                blocks_outlive_the_daemon_that_wrote_them
                a_local_tiers_changes_keep_its_listing_exact
            );
        }
    };
    (@tests $settings:expr, $attributes:tt, $($test:ident)*) => {
        $(contract!(@test $settings, $attributes, $test);)*
    };
    (@test $settings:expr, [$($attribute:meta)?], $test:ident) => {
        #[tokio::test]
        $(#[$attribute])?
        async fn $test() {
            super::$test(Fixture::open($settings).await).await;
        }
    };
}

contract!(disk_auto, on_disk(disk::Io::Auto));
contract!(disk_threads, on_disk(disk::Io::Threads));
contract!(disk_buffered, on_disk(disk::Io::Buffered));
contract!(shared_folder, in_folder);
contract!(store_valkey, in_store("TEST_VALKEY_URL"), ignore = "needs a Valkey server");
contract!(store_s3, in_store("TEST_S3_URL"), ignore = "needs an S3 server");
