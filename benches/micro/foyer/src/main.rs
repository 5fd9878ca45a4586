//! Fills a foyer disk cache in a folder. Then, for each line on standard input, it reads every block
//! into a pool as a disk tier would have to, and prints the bytes per second.
//!
//! Usage: foyer-reads FOLDER BLOCK_BYTES BLOCKS DEPTH uring|psync

use std::time::Instant;

use anyhow::{Context, bail, ensure};
use foyer::{
    BlockEngineConfig, DeviceBuilder, FsDeviceBuilder, HybridCache, HybridCacheBuilder,
    HybridCachePolicy, IoEngineConfig, Load, PsyncIoEngineConfig, UringIoEngineConfig,
};
use futures_util::{StreamExt, stream};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [folder, bytes, blocks, depth, engine] = &args[..] else {
        bail!("five arguments are needed")
    };
    let (bytes, blocks, depth): (usize, usize, usize) =
        (bytes.parse()?, blocks.parse()?, depth.parse()?);
    let capacity = 2 * blocks * bytes + (256 << 20);
    let device = FsDeviceBuilder::new(folder).with_capacity(capacity).with_direct(true).build()?;
    let io: Box<dyn IoEngineConfig> = match engine.as_str() {
        "uring" => Box::new(UringIoEngineConfig::new().with_io_depth(depth)),
        _ => Box::new(PsyncIoEngineConfig::new()),
    };
    let cache: HybridCache<usize, Vec<u8>> = HybridCacheBuilder::new()
        .with_policy(HybridCachePolicy::WriteOnInsertion)
        .memory(1)
        .storage()
        .with_io_engine_config(io)
        .with_engine_config(BlockEngineConfig::new(device).with_buffer_pool_size(64 << 20))
        .build()
        .await?;
    for key in 0..blocks {
        cache.insert(key, vec![key as u8; bytes]);
        // It drops what it cannot write at once.
        if (key + 1) % ((4 << 20) / bytes).max(1) == 0 || key + 1 == blocks {
            cache.storage().wait().await;
        }
    }
    cache.memory().clear();

    let mut pool = vec![1u8; blocks * bytes];
    println!("ready");
    while std::io::stdin().read_line(&mut String::new())? > 0 {
        let started = Instant::now();
        let read = |key| {
            let cache = cache.clone();
            tokio::spawn(async move { cache.storage().load(&key).await })
        };
        let mut reads = stream::iter(0..blocks).map(read).buffer_unordered(depth);
        while let Some(read) = reads.next().await {
            let Load::Entry { key, value, .. } = read?.context("a read failed")? else {
                bail!("a block did not come from the disk");
            };
            ensure!(value[0] == key as u8, "a block was wrong");
            pool[key * bytes..][..bytes].copy_from_slice(&value);
        }
        println!("{}", std::hint::black_box(&pool).len() as f64 / started.elapsed().as_secs_f64());
    }
    Ok(())
}
