//! How many blocks a disk tier of a given size holds, with and without compression.
#![cfg(test)]

use std::path::Path;
use std::sync::Arc;

use kvcache_core::{ByteSize, Key, Namespace};
use kvcache_tier::compression::Mode;
use kvcache_tier::{Block, ReadResult, Settings, Tier, WriteResult, disk};
use kvcache_transfer::{Memory, Span, spans};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// Distinct blocks to write. Each holds bf16 numbers, after a share of random bytes.
const CONTENTS: usize = 16;

struct Disk {
    tier: Box<dyn Tier>,
    settings: Settings,
    namespace: Namespace,
    random: StdRng,
    /// Each key that was written, with its block's memory.
    written: Vec<(Key, Span)>,
}

fn span(len: usize) -> Span {
    Span { memory: Arc::new(Memory::anonymous(len).unwrap()), offset: 0, len }
}

impl Disk {
    async fn open(folder: &Path, block_bytes: u32, raw_blocks: u64, compression: Mode) -> Self {
        let size = ByteSize(raw_blocks * u64::from(block_bytes));
        let (folder, io) = (folder.into(), disk::Io::Auto);
        let settings = Settings::Disk(disk::Settings { folder, size, io, compression });
        let tier = kvcache_tier::create(&settings, &[]).unwrap();
        tier.open().await;
        let (shard_bytes, shard_nodes) = (vec![block_bytes], Vec::new());
        let namespace = Namespace {
            digest: [1; 32],
            model: "m".into(),
            block_tokens: 16,
            shard_bytes,
            shard_nodes,
        };
        Self { tier, settings, namespace, random: StdRng::seed_from_u64(1), written: Vec::new() }
    }

    async fn reopen(&mut self, compression: Mode) {
        let previous = [self.settings.clone()];
        self.settings.set_compression(compression);
        self.tier = kvcache_tier::create(&self.settings, &previous).unwrap();
        self.tier.open().await;
    }

    async fn reopen_within(&mut self, budget_entries: u64, limit_entries: u64) {
        let [budget, limit] =
            [budget_entries, limit_entries].map(|entries| ByteSize(entries * 256));
        let (previous, disk_index) = ([self.settings.clone()], disk::IndexMemory { budget, limit });
        let memory = kvcache_tier::MemoryLimits { disk_index, ..kvcache_tier::MemoryLimits::NONE };
        self.tier = kvcache_tier::create_within(&self.settings, &previous, memory).unwrap();
        self.tier.open().await;
    }

    fn contents(&mut self, random_percent: impl Fn(usize) -> usize) -> Vec<Span> {
        let len = self.namespace.block_bytes() as usize;
        let number = |_| self.random.random::<f32>() - self.random.random::<f32>();
        let numbers = (0..len / 2).map(number).map(|number| (number.to_bits() >> 16) as u16);
        let numbers: Vec<u8> = numbers.flat_map(u16::to_le_bytes).collect();
        let block = |turn| {
            let (mut bytes, block) = (numbers.clone(), span(len));
            bytes.rotate_left(2 * turn);
            self.random.fill(&mut bytes[..len * random_percent(turn) / 100]);
            block.memory.write(0, &bytes);
            block
        };
        (0..CONTENTS).map(block).collect()
    }

    /// Writes prompts of up to 8 blocks, and uses older blocks again, which scatters the evictions.
    async fn fill(&mut self, blocks: usize, contents: &[Span]) {
        let end = self.written.len() + blocks;
        while self.written.len() < end {
            let (mut prompt, mut parent) = (Vec::new(), None);
            for _ in 0..self.random.random_range(1..=8) {
                let (key, own) =
                    (self.random.random(), &contents[self.random.random_range(..CONTENTS)]);
                prompt.push(Block { key, parent: parent.replace(key), spans: vec![own.clone()] });
                self.written.push((key, own.clone()));
            }
            let results = self.tier.write(&self.namespace, prompt).await;
            assert!(results.iter().all(|&result| result == WriteResult::Written), "{results:?}");
            let old = self.written[self.random.random_range(..self.written.len())].0;
            self.tier.touch(&self.namespace, &[old]).await;
        }
    }

    /// Reads every block that the tier has, checks its bytes, and returns how many there are.
    async fn count(&self) -> usize {
        let (target, mut count) = ([span(self.namespace.block_bytes() as usize)], 0);
        for (key, expected) in &self.written {
            let block = Block { key: *key, parent: None, spans: target.to_vec() };
            match self.tier.read(&self.namespace, block).await {
                ReadResult::Read => count += 1,
                ReadResult::Absent => continue,
                result => panic!("{result:?}"),
            }
            let [mut found, mut wanted] = [Vec::new(), Vec::new()];
            spans::gather(&target, &mut found);
            spans::gather(std::slice::from_ref(expected), &mut wanted);
            assert!(found == wanted);
        }
        let usage = self.tier.usage();
        assert!(usage.allocated_bytes <= usage.capacity_bytes);
        count
    }

    fn used_share(&self) -> f64 {
        self.tier.usage().used_bytes as f64 / self.tier.usage().capacity_bytes as f64
    }
}

#[tokio::test]
async fn a_full_disk_holds_as_many_more_blocks_as_the_ratio_says() {
    // Blocks of 32 KiB take six pages in place of eight.
    for (block_bytes, raw_blocks, gain_min) in [(32 << 10, 256, 1.29), (256 << 10, 128, 1.42)] {
        let folder = tempfile::tempdir().unwrap();
        let mut disk = Disk::open(folder.path(), block_bytes, raw_blocks, Mode::On).await;
        let contents = disk.contents(|_| 0);
        disk.fill(2 * raw_blocks as usize, &contents).await;
        let ratio = disk.tier.usage().compression.ratio().unwrap();
        let blocks = disk.tier.usage().namespaces[0].blocks as usize;
        disk.reopen(Mode::Off).await;
        assert_eq!(disk.count().await, blocks);
        let gain = blocks as f64 / raw_blocks as f64;
        assert!(gain > gain_min && gain > 0.96 * ratio, "{gain} at a ratio of {ratio}");
    }
}

#[tokio::test]
async fn raw_and_compressed_blocks_take_each_others_space_without_stranding_it() {
    let folder = tempfile::tempdir().unwrap();
    let mut disk = Disk::open(folder.path(), 64 << 10, 192, Mode::Off).await;
    let (even, uneven) = (disk.contents(|_| 0), disk.contents(|turn| 100.min(turn * 8)));
    for (mode, contents, share_min, ratios) in [
        (Mode::Off, &even, 0.95, 1.0..=1.0),
        (Mode::On, &even, 0.93, 1.3..=1.5),
        (Mode::On, &uneven, 0.9, 1.05..=1.3),
        // The gaps that shorter blocks have left close only as their neighbours are replaced.
        (Mode::Off, &even, 0.85, 1.0..=1.05),
    ] {
        disk.reopen(mode).await;
        disk.fill(500, contents).await;
        let (share, ratio) = (disk.used_share(), disk.tier.usage().compression.ratio().unwrap());
        assert!(share > share_min && ratios.contains(&ratio), "{mode}: {share}, {ratio}");
        assert_eq!(disk.count().await as u64, disk.tier.usage().namespaces[0].blocks);
    }
}

#[tokio::test]
async fn a_disk_grows_only_as_far_as_its_index_has_memory_and_loses_nothing_to_less() {
    for mode in [Mode::Off, Mode::On] {
        let folder = tempfile::tempdir().unwrap();
        let mut disk = Disk::open(folder.path(), 32 << 10, 8192, mode).await;
        let contents = disk.contents(|_| 0);
        disk.reopen_within(1024, 4096).await;
        disk.fill(1200, &contents).await;
        let (count, usage) = (disk.count().await, disk.tier.usage());
        assert!((512..=1024).contains(&count), "{mode}: {count}");
        assert_eq!(usage.capacity_bytes, usage.allocated_bytes);

        disk.reopen_within(128, 256).await;
        let fault = disk.tier.health().read_fault.unwrap();
        assert!(fault.contains("more blocks than 64 KiB of memory can index"), "{fault}");

        disk.reopen_within(128, 4096).await;
        assert_eq!(disk.count().await, count, "{mode}");
        disk.fill(1200, &contents).await;
        assert_eq!(disk.tier.usage().allocated_bytes, usage.allocated_bytes);
        assert!(disk.count().await >= 512);
    }
}

#[tokio::test]
async fn the_directory_keeps_format_1_until_it_has_a_compressed_block() {
    let folder = tempfile::tempdir().unwrap();
    let mut disk = Disk::open(folder.path(), 32 << 10, 64, Mode::On).await;
    for (random_percent, version) in [(100, "1\n"), (0, "2\n")] {
        let contents = disk.contents(|_| random_percent);
        disk.fill(4, &contents).await;
        assert_eq!(std::fs::read_to_string(folder.path().join("kvcache-format")).unwrap(), version);
    }
    assert_eq!(disk.count().await, disk.written.len());
}

#[tokio::test]
async fn a_block_larger_than_the_tiers_buffers_is_compressed_too() {
    let folder = tempfile::tempdir().unwrap();
    let mut disk = Disk::open(folder.path(), 40 << 20, 2, Mode::On).await;
    // Most of the block is random, so that it stays large.
    let (block, mut noise) = (span(40 << 20), vec![0; 1 << 20]);
    disk.random.fill(&mut noise[..]);
    (0..35).for_each(|at| block.memory.write(at << 20, &noise));
    let blocks = vec![Block { key: [2; 32], parent: None, spans: vec![block.clone()] }];
    assert_eq!(disk.tier.write(&disk.namespace, blocks).await, [WriteResult::Written]);
    disk.written.push(([2; 32], block));
    assert_eq!(disk.count().await, 1);
    assert!(disk.tier.usage().used_bytes < 36 << 20);
}

#[tokio::test]
async fn a_full_raw_disk_that_starts_to_compress_keeps_the_blocks_in_use() {
    let folder = tempfile::tempdir().unwrap();
    let mut disk = Disk::open(folder.path(), 32 << 10, 1024, Mode::Off).await;
    let contents = disk.contents(|_| 0);
    disk.fill(1000, &contents).await;
    disk.reopen(Mode::On).await;
    // These lie among the oldest blocks, so their segments are old on average.
    let in_use = Vec::from_iter(disk.written[..200].iter().step_by(40).map(|(key, _)| *key));
    assert!(disk.tier.touch(&disk.namespace, &in_use).await.is_empty());
    disk.fill(200, &contents).await;
    assert!(disk.tier.usage().evicted_blocks > 0);
    assert_eq!(disk.tier.contains(&disk.namespace, &in_use).await, [true; 5]);
}
