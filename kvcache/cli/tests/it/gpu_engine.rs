//! The GPU copy engines and their self-check, on the fake drivers.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use kvcache_transfer::gpu::{
    Device, GpuEngine, GpuError, Method, Paths, PinBudget, PinError, Vendor, Workload,
};
use kvcache_transfer::{CopyEngine, Direction, HostEngine, Layout, Memory, Plan, Segment, Span};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, RngExt, SeedableRng};

use crate::fake_gpu::{FakeGpu, VENDORS};

fn host(bytes: usize) -> Arc<Memory> {
    Memory::map_segment(Segment::create(bytes).unwrap().as_fd()).unwrap().into()
}

fn pinned(paths: &Paths, bytes: usize) -> Arc<Memory> {
    let memory = host(bytes);
    memory.pin(paths.device()).unwrap();
    memory
}

fn on_gpu(paths: &Paths, bytes: usize) -> Arc<Memory> {
    Memory::on_gpu(paths.device(), bytes).unwrap().into()
}

fn content(memory: &Memory) -> Vec<u8> {
    memory.download(0, memory.size()).unwrap()
}

fn plan(way: Direction, pages: &Arc<Memory>, run: usize, ids: &[u32], pool: &Arc<Memory>) -> Plan {
    let span = Span { memory: Arc::clone(pool), offset: 0, len: ids.len() * run };
    let layout = Layout::layered(pages, 1, run).unwrap();
    Plan::new(way, layout.into(), ids.to_vec(), vec![span]).unwrap()
}

#[test]
fn every_path_gives_the_host_engines_bytes() {
    const BYTES: usize = 1 << 20;
    let mut reference = HostEngine::new(1.try_into().unwrap()).unwrap();
    for fake in VENDORS.map(FakeGpu::new) {
        let all = fake.paths(Method::Kernel);
        // The pages, and then three kinds of pool.
        let ours = [on_gpu(&all, BYTES), pinned(&all, BYTES), host(BYTES), on_gpu(&all, BYTES)];
        let theirs = [(); 4].map(|()| host(BYTES));
        let (mut random, mut bytes) = (StdRng::seed_from_u64(1), vec![0; BYTES]);
        for (ours, theirs) in ours.iter().zip(&theirs) {
            random.fill_bytes(&mut bytes);
            [ours, theirs].iter().for_each(|memory| memory.upload(0, &bytes).unwrap());
        }
        for case in 0..60 {
            let method = [Method::Plain, Method::Dma, Method::Kernel][case % 3];
            let way = [Direction::Load, Direction::Store][case % 2];
            let (layers, run) = (random.random_range(1..4), [48, 1001, 4096, 70_000][case / 6 % 4]);
            let mut pages: Vec<u32> = (0..(BYTES / (layers * run)).min(40) as u32).collect();
            pages[1..].shuffle(&mut random);
            pages.truncate(pages.len() / 2);
            let total = pages.len() * layers * run;
            let mut cuts = [0, random.random_range(0..total), random.random_range(0..total), total];
            cuts.sort_unstable();
            let offset = random.random_range(0..3) * 8;
            let plan = |memories: &[Arc<Memory>; 4]| {
                let spans = memories[1..].iter().zip(cuts.windows(2)).map(|(memory, cut)| Span {
                    memory: Arc::clone(memory),
                    offset: offset + cut[0],
                    len: cut[1] - cut[0],
                });
                let layout = Layout::layered(&memories[0], layers, run).unwrap();
                Plan::new(way, layout.into(), pages.clone(), spans.collect()).unwrap()
            };
            GpuEngine::new(&all.only(method).unwrap()).unwrap().run(plan(&ours), None).unwrap();
            reference.run(plan(&theirs), None).unwrap();
            assert!(ours.iter().zip(&theirs).all(|(a, b)| content(a) == content(b)), "{case}");
        }
        assert!(!fake.calls("launch").is_empty() && !fake.calls("batch").is_empty());
    }
}

#[test]
fn neighbours_merge_and_long_copies_are_cut_to_the_drivers_limits() {
    let fake = FakeGpu::new(Vendor::Hip);
    let paths = fake.paths(Method::Kernel);
    let (pages, pool) = (on_gpu(&paths, 16 * 70_000), pinned(&paths, 16 * 70_000));
    let words: Vec<u8> = (0..70_000u128).flat_map(u128::to_le_bytes).collect();
    pool.upload(0, &words).unwrap();
    let load = |method, ids: &[u32]| {
        fake.forget_calls();
        pages.upload(0, &vec![0; words.len()]).unwrap();
        let mut engine = GpuEngine::new(&paths.only(method).unwrap()).unwrap();
        engine.run(plan(Direction::Load, &pages, 16, ids, &pool), None).unwrap();
        let found = content(&pages);
        assert!(
            ids.iter().zip(words.chunks(16)).all(|(&id, w)| &found[id as usize * 16..][..16] == w)
        );
    };
    load(Method::Dma, &[4, 5, 6, 1, 2, 9]);
    assert_eq!(fake.calls("batch"), ["3"]);
    let backwards: Vec<u32> = (0..70_000).rev().collect();
    load(Method::Dma, &backwards[..9000]);
    assert_eq!(fake.calls("batch"), ["8192", "808"]);
    load(Method::Kernel, &backwards);
    assert_eq!(fake.calls("launch").len(), 70_000usize.div_ceil(2048));
}

#[test]
fn memory_that_is_not_pinned_passes_through_the_staging_buffers_in_order() {
    const RUN: usize = (1 << 20) + 4112;
    const PAGES: usize = 36;
    for (fake, method) in VENDORS.map(FakeGpu::new).iter().zip([Method::Dma, Method::Kernel]) {
        let paths = fake.paths(method);
        let (pages, pool) = (on_gpu(&paths, PAGES * RUN), host(PAGES * RUN));
        let mut original = vec![0; PAGES * RUN];
        StdRng::seed_from_u64(2).fill_bytes(&mut original);
        pool.upload(0, &original).unwrap();
        let backwards: Vec<u32> = (0..PAGES as u32).rev().collect();
        let mut engine = GpuEngine::new(&paths).unwrap();
        // A buffer that is reused too soon would show behind these delays.
        fake.set("slow-batch", 1).set("slow-launch", 1).forget_calls();
        engine.run(plan(Direction::Load, &pages, RUN, &backwards, &pool), None).unwrap();
        assert_eq!(fake.calls("batch").len() + fake.calls("launch").len(), 5);
        assert!(content(&pages).chunks(RUN).rev().eq(original.chunks(RUN)));
        pool.upload(0, &vec![0; PAGES * RUN]).unwrap();
        engine.run(plan(Direction::Store, &pages, RUN, &backwards, &pool), None).unwrap();
        assert!(content(&pool) == original);
    }
}

/// How many of a pool's 500 segments of 1 GiB get pinned, and the MiB that are then free.
fn pinned_of_a_large_pool(free_mib: u64, bytes_per_page: u64) -> (usize, u64) {
    let fake = FakeGpu::new(Vendor::Cuda);
    fake.set("total-bytes", free_mib << 20).set("pin-cost", bytes_per_page);
    let device = Device::open(&fake.driver(), 0).unwrap();
    let mut budget = PinBudget::new(device.clone());
    // These segments are never touched, so they take no memory.
    let pool: Vec<_> = (0..500).map(|_| Arc::new(Memory::anonymous(1 << 30).unwrap())).collect();
    let refusals = pool.iter().filter_map(|segment| budget.pin(segment).err());
    let refused = refusals.inspect(|error| assert_eq!(*error, PinError::OverBudget)).count();
    let found = (pool.len() - refused, device.memory().unwrap().0 >> 20);
    assert_eq!(budget.cost().host_bytes, (found.0 as u64) << 30);
    drop(pool);
    assert_eq!((budget.cost().host_bytes, device.memory().unwrap().0 >> 20), (0, free_mib));
    found
}

#[test]
fn pinning_stops_where_its_measured_cost_would_crowd_the_engine() {
    assert_eq!(pinned_of_a_large_pool(512, 8), (64, 384), "a full GPU");
    assert_eq!(pinned_of_a_large_pool(1536, 8), (64, 1408), "the rest is for torch's peaks");
    assert_eq!(pinned_of_a_large_pool(8192, 8), (256, 7680), "a GPU with room");
    assert_eq!(pinned_of_a_large_pool(512, 0), (500, 512), "huge pages");
    assert_eq!(pinned_of_a_large_pool(512, 200), (2, 412), "a driver with costly tables");
    assert_eq!(pinned_of_a_large_pool(300, 8), (0, 300), "no room at all");
}

#[test]
fn copies_wait_for_the_engines_stream() {
    for fake in VENDORS.map(FakeGpu::new) {
        let paths = fake.paths(Method::Dma);
        let (pages, written, pool) = (on_gpu(&paths, 64), on_gpu(&paths, 64), pinned(&paths, 64));
        written.upload(0, &[7; 64]).unwrap();
        let mut model = Workload::new(paths.device(), 1, Duration::from_millis(1)).unwrap();
        fake.set("slow-compute", 1);
        for (way, expected) in [(Direction::Store, 7), (Direction::Load, 1)] {
            pool.upload(0, &[1; 64]).unwrap();
            (0..5).for_each(|_| model.queue_compute().unwrap());
            model.queue_copy(&written, &pages).unwrap();
            let (mut engine, fence) = (GpuEngine::new(&paths).unwrap(), model.fence().unwrap());
            engine.run(plan(way, &pages, 64, &[0], &pool), Some(&fence)).unwrap();
            model.drain().unwrap();
            assert_eq!([content(&pages), content(&pool)], [[expected; 64]; 2]);
        }
    }
}

#[test]
fn a_copy_that_fails_has_stopped_when_it_returns() {
    let fake = FakeGpu::new(Vendor::Cuda);
    let paths = fake.paths(Method::Dma);
    let (pages, first, second) = (on_gpu(&paths, 128), pinned(&paths, 64), on_gpu(&paths, 64));
    pages.upload(0, &[7; 128]).unwrap();
    let spans = [&first, &second].map(|pool| Span { memory: Arc::clone(pool), offset: 0, len: 64 });
    let layout = Layout::layered(&pages, 1, 64).unwrap();
    let both = Plan::new(Direction::Store, layout.into(), vec![0, 1], spans.into()).unwrap();
    let mut engine = GpuEngine::new(&paths.only(Method::Plain).unwrap()).unwrap();
    fake.set("slow-copy_out", 1).set("fail-copy_within", 1).set("fail-event_create", 1);
    assert!(engine.run(both, None).unwrap_err().to_string().contains("cuMemcpyDtoDAsync"));
    assert_eq!(content(&first), [7; 64]);
}

#[test]
fn the_self_check_switches_off_a_path_that_fails_or_lies() {
    let cases = [
        (Vendor::Cuda, "corrupt-batch", "batched DMA", "a call for each run"),
        (Vendor::Hip, "fail-batch", "batched DMA", "a call for each run"),
        (Vendor::Cuda, "corrupt-launch", "the copy kernel", "batched DMA"),
        (Vendor::Cuda, "fail-module_load", "the copy kernel", "batched DMA"),
        (Vendor::Hip, "fail-compile", "the copy kernel", "batched DMA"),
        (Vendor::Hip, "fail-pin", "memlock", "a call for each run"),
        (Vendor::Hip, "corrupt-copy_within", "the HBM tier", "batched DMA"),
    ];
    for (vendor, fault, named, left) in cases {
        let fake = FakeGpu::new(vendor);
        let paths = fake.set(fault, 1).paths(Method::Kernel);
        assert!(matches!(paths.faults(), [only] if only.contains(named)), "{:?}", paths.faults());
        assert!(paths.to_string().contains(left), "{fault}: {paths}");
        let kernel_is_off = ["the copy kernel", "memlock"].contains(&named);
        assert_eq!(paths.only(Method::Kernel).is_none(), kernel_is_off);
    }
    let fake = FakeGpu::new(Vendor::Cuda);
    let device = Device::open(&fake.set("corrupt-copy_out", 1).driver(), 0).unwrap();
    assert_eq!(Paths::check(&device, Method::Auto).unwrap_err(), GpuError::WrongBytes);
}

#[test]
fn the_crossover_follows_the_device() {
    let fake = FakeGpu::new(Vendor::Cuda);
    let slow_dma = fake.set("slow-pieces", 1).paths(Method::Auto).to_string();
    assert!(slow_dma.contains("the kernel for loads"), "{slow_dma}");
    fake.unset("slow-pieces");
    let slow_kernel = fake.set("slow-launch", 1).paths(Method::Auto).to_string();
    assert_eq!(slow_kernel, "batched DMA; the kernel for the HBM tier");
}

#[test]
fn batches_are_made_as_each_release_of_hip_takes_them() {
    for (version, batches) in
        [(60_400_000, false), (70_200_000, true), (71_300_000, true), (71_600_000, true)]
    {
        let fake = FakeGpu::new(Vendor::Hip);
        assert_eq!(fake.set("version", version).paths(Method::Dma).faults(), [""; 0]);
        assert_eq!(!fake.calls("batch").is_empty(), batches);
    }
}
