//! vLLM's scheduler: running requests first, then those that wait, in order, within a token budget.

use std::collections::VecDeque;

use hashbrown::HashMap;
use kvcache_core::Key;

use super::Scenario;
use super::arrivals::Arrivals;
use super::offload::{Offload, Progress, Transfer};
use super::pages::{Holding, Pages};
use super::tally::{Prediction, Tally};
use crate::workload::{Block, Request};
use crate::{BLOCK_TOKENS, Setting, pool};

struct Sequence<'a> {
    index: usize,
    request: &'a Request,
    sent_at: f64,
    generated: u64,
    computed: u64,
    /// The tokens that the present step computes.
    scheduled: u64,
    holding: Holding,
    /// Only while it holds pages, since a queue can be as long as the trace.
    keys: Vec<Key>,
    stored: Progress,
    was_admitted: bool,
}

impl Sequence<'_> {
    fn tokens(&self) -> u64 {
        self.request.prompt_tokens + self.generated
    }

    fn full_blocks(&self, tokens: u64) -> usize {
        self.request.blocks.len().min((tokens / BLOCK_TOKENS) as usize)
    }
}

pub(super) struct Engine<'a> {
    scenario: &'a Scenario,
    now: f64,
    arrivals: Arrivals<'a>,
    pages: Pages,
    offload: Option<Offload<'a>>,
    waiting: VecDeque<Sequence<'a>>,
    /// In the order in which their loads end.
    loading: VecDeque<(Transfer, Sequence<'a>)>,
    /// By the first block of each load: the requests that wait for it instead of loading it too.
    followers: HashMap<Block, Vec<Sequence<'a>>>,
    running: Vec<Sequence<'a>>,
    tally: Tally,
}

impl<'a> Engine<'a> {
    pub fn new(scenario: &'a Scenario, setting: &Setting) -> Self {
        let Scenario { workload, scheduling, speeds, .. } = scenario;
        Self {
            scenario,
            now: 0.0,
            arrivals: Arrivals::new(&workload.requests, speeds.prefill),
            pages: Pages::new(
                setting.engine_tokens,
                scheduling.page_tokens,
                workload.distinct_blocks,
            ),
            offload: Offload::new(scenario, setting),
            waiting: VecDeque::new(),
            loading: VecDeque::new(),
            followers: HashMap::new(),
            running: Vec::new(),
            tally: Tally::default(),
        }
    }

    pub fn run(mut self) -> Prediction {
        loop {
            self.take_arrivals();
            let preemptions = self.tally.preemptions;
            let budget = self.schedule_running();
            let preempted = self.tally.preemptions > preemptions;
            if !preempted {
                self.admit(budget);
            }
            if !self.running.is_empty() {
                self.execute(preempted);
            } else if !preempted {
                let Some(event) = self.next_event() else { break };
                self.now = event.max(self.now);
            }
        }
        let counted = self.scenario.workload.requests.iter().filter(|request| request.counted);
        debug_assert_eq!(self.tally.requests as usize, counted.count());
        let link = self.offload.map(|offload| (offload.load_seconds, offload.store_seconds));
        let (load_seconds, store_seconds) = link.unwrap_or_default();
        self.tally.predict(self.now, load_seconds, store_seconds)
    }

    fn next_event(&self) -> Option<f64> {
        let load = self.loading.front().map(|(transfer, _)| transfer.done_at);
        // One that has ended and is still there waits for a place among the running.
        let load = load.filter(|&done_at| done_at > self.now || self.running.is_empty());
        self.arrivals
            .peek()
            .map(|arrival| arrival.at)
            .into_iter()
            .chain(load)
            .min_by(f64::total_cmp)
    }

    fn take_arrivals(&mut self) {
        while let Some(arrival) = self.arrivals.pop_until(self.now) {
            let request = &self.scenario.workload.requests[arrival.index];
            let announce =
                |offload: &mut Offload| offload.announce(&pool::keys(&request.blocks), self.now);
            self.waiting.push_back(Sequence {
                index: arrival.index,
                request,
                sent_at: arrival.sent_at,
                generated: 0,
                computed: 0,
                scheduled: 0,
                holding: Holding::default(),
                keys: Vec::new(),
                stored: self.offload.as_mut().map(announce).unwrap_or_default(),
                was_admitted: false,
            });
        }
    }

    /// Returns what is left of the step's tokens. Where pages run out, the newest starts again.
    fn schedule_running(&mut self) -> u64 {
        let (mut budget, mut next) = (self.scenario.scheduling.step_tokens, 0);
        while let Some(sequence) = self.running.get_mut(next) {
            let tokens = sequence.tokens();
            if self.pages.grow(&mut sequence.holding, tokens) {
                schedule(sequence, &mut budget, &mut self.pages);
                next += 1;
            } else if let Some(mut newest) = self.running.pop() {
                self.pages.release(std::mem::take(&mut newest.holding), &newest.request.blocks);
                self.waiting.push_front(newest);
                self.tally.preemptions += 1;
            }
        }
        budget
    }

    fn admit(&mut self, mut budget: u64) {
        while budget > 0 && (self.running.len() as u64) < self.scenario.scheduling.sequences {
            let Some(mut sequence) = self.take_loaded().or_else(|| self.take_waiting()) else {
                break;
            };
            schedule(&mut sequence, &mut budget, &mut self.pages);
            self.running.push(sequence);
        }
    }

    fn take_loaded(&mut self) -> Option<Sequence<'a>> {
        let (transfer, sequence) =
            self.loading.pop_front_if(|(load, _)| load.done_at <= self.now)?;
        self.offload.iter_mut().for_each(|offload| offload.finish(&transfer));
        let followers = self.followers.remove(&sequence.request.blocks[sequence.holding.blocks]);
        followers
            .into_iter()
            .flatten()
            .rev()
            .for_each(|follower| self.waiting.push_front(follower));
        Some(sequence)
    }

    /// The next that can run at once. Those before it start their loads, or follow another's.
    fn take_waiting(&mut self) -> Option<Sequence<'a>> {
        while let Some(mut sequence) = self.waiting.pop_front() {
            // One token must be left to compute.
            let blocks = &sequence.request.blocks[..sequence.full_blocks(sequence.tokens() - 1)];
            let local = self.pages.hit(blocks);
            if let Some(followers) = blocks.get(local).and_then(|next| self.followers.get_mut(next))
            {
                followers.push(sequence);
                continue;
            }
            let Some(holding) = self.pages.admit(&blocks[..local], sequence.tokens()) else {
                self.waiting.push_front(sequence);
                break;
            };
            sequence.holding = holding;
            let transfer = self.offload.as_mut().and_then(|offload| {
                sequence.keys = pool::keys(&sequence.request.blocks);
                let (keys, stored) = (&sequence.keys, &mut sequence.stored);
                (local < blocks.len())
                    .then(|| offload.load(keys, local, blocks.len(), stored, self.now))?
            });
            let [hbm, dram, disk] = transfer.as_ref().map_or([0; 3], |transfer| transfer.blocks);
            sequence.computed = (local + hbm + dram + disk) as u64 * BLOCK_TOKENS;
            if !std::mem::replace(&mut sequence.was_admitted, true) {
                self.tally.prompt_tokens += sequence.request.prompt_tokens;
                let totals = self.tally.hit_blocks.iter_mut();
                totals.zip([local, hbm, dram, disk]).for_each(|(total, hit)| *total += hit as u64);
            }
            let Some(transfer) = transfer else { return Some(sequence) };
            self.followers.insert(blocks[local], Vec::new());
            self.loading.push_back((transfer, sequence));
        }
        None
    }

    /// Runs the scheduled step, or as many like it as can pass before anything changes.
    fn execute(&mut self, just_once: bool) {
        let Scenario { model, speeds, .. } = self.scenario;
        let seconds_after = |steps: u64| {
            let chunks =
                self.running.iter().filter(|sequence| sequence.scheduled > 0).map(|sequence| {
                    let from = sequence.computed + steps;
                    speeds.prefill.chunk(&speeds.decode, model, from, from + sequence.scheduled)
                });
            let tokens = self.running.iter().map(|sequence| sequence.scheduled).sum();
            speeds.decode.step(model, tokens) + chunks.sum::<f64>()
        };
        let first = seconds_after(0);
        let steps = if just_once { 1 } else { self.alike_steps(first) };
        self.now +=
            if steps > 1 { (first + seconds_after(steps - 1)) / 2.0 * steps as f64 } else { first };

        for sequence in &mut self.running {
            sequence.computed += sequence.scheduled * steps;
            self.pages.grow(&mut sequence.holding, sequence.computed);
            if let Some(offload) = &mut self.offload {
                let computed = &sequence.keys[..sequence.full_blocks(sequence.computed)];
                offload.store(computed, &mut sequence.stored, self.now);
            }
            if sequence.computed >= sequence.tokens() {
                if sequence.generated == 0 {
                    self.tally.ttfts.push(self.now - sequence.sent_at);
                }
                sequence.generated += steps;
            }
        }
        let ended =
            |sequence: &mut Sequence| sequence.generated >= sequence.request.output_tokens.max(1);
        for sequence in self.running.extract_if(.., ended) {
            self.pages.release(sequence.holding, &sequence.request.blocks);
            self.tally.requests += 1;
            self.tally.output_tokens += sequence.generated;
            if self.arrivals.ended(sequence.index, self.now) {
                self.tally = Tally::starting_at(self.now);
                self.offload.iter_mut().for_each(Offload::restart_counts);
            }
        }
    }

    /// Steps that only decode are alike until a request ends or arrives, or pages run short.
    fn alike_steps(&self, step_seconds: f64) -> u64 {
        let left = |sequence: &Sequence| {
            let decodes = sequence.generated > 0
                && sequence.scheduled == 1
                && sequence.computed + 1 == sequence.tokens();
            if decodes { sequence.request.output_tokens - sequence.generated } else { 1 }
        };
        let until_end = self.running.iter().map(left).min().unwrap_or(1);
        let until_event =
            self.next_event().map_or(u64::MAX, |at| ((at - self.now) / step_seconds) as u64);
        until_end.min(until_event).min(self.pages.room_for_each(self.running.len() as u64)).max(1)
    }
}

/// vLLM lets others hit a block from the moment that it is scheduled.
fn schedule(sequence: &mut Sequence, budget: &mut u64, pages: &mut Pages) {
    sequence.scheduled = (sequence.tokens() - sequence.computed).min(*budget);
    *budget -= sequence.scheduled;
    let blocks = sequence.full_blocks(sequence.computed + sequence.scheduled);
    pages.publish(&mut sequence.holding, &sequence.request.blocks[..blocks]);
}
