//! A seeded simulation of the core under faults, which checks the invariants at every step.
#![cfg(test)]

mod clients;
#[path = "../common/mod.rs"]
mod common;
mod memory;
mod world;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use clients::{Simulation, Tally};
use kvcache_core::{Cache, Policy};

const POLICIES: [Policy; 2] = [Policy::Learned, Policy::Lru];

fn simulate(policy: Policy, seeds: Range<u64>, steps: u64) {
    let mut tally = Tally::default();
    for seed in seeds.clone() {
        let mut step = 0;
        let run = AssertUnwindSafe(|| {
            let mut simulation = Simulation::new(Cache::with_estimates(policy), seed, &mut tally);
            while step < steps {
                simulation.step();
                step += 1;
            }
            simulation.end();
        });
        assert!(catch_unwind(run).is_ok(), "under {policy}, seed {seed} fails at step {step}");
    }
    let total = seeds.count() as u64 * steps;
    println!("{policy}, {total} steps: {tally:?}");
    assert!(tally.loaded_bytes > total && tally.loaded_from_hbm_bytes > total, "{tally:?}");
    assert!(tally.evicted_blocks > total / 100, "{tally:?}");
    assert!(tally.crashes_in_a_copy.min(tally.stalls_in_a_copy) > total / 5000, "{tally:?}");
    // The learned policy follows LRU until it is ahead.
    let learned = tally.steps_in_learned_order > total / 20 && tally.declined_blocks > 0;
    assert_eq!(learned, policy == Policy::Learned, "{tally:?}");
}

#[test]
fn the_invariants_hold_while_clients_crash_stall_and_reconnect() {
    POLICIES.into_iter().for_each(|policy| simulate(policy, 0..6, 8_000));
}

#[test]
#[ignore = "a long run, for `make soak`"]
fn the_invariants_hold_for_a_million_steps() {
    POLICIES.into_iter().for_each(|policy| simulate(policy, 100..140, 25_000));
}
