//! Contexts that their users have said will come back. They are evicted last, within a share.

use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::history::{History, NodeId, NodeIndex};

/// Retained contexts together take at most this fraction of the pool.
const POOL_DIVISOR: usize = 4;
const CONTEXTS_MAX: usize = 1024;

#[derive(Clone, Copy, Debug)]
struct Context {
    /// The node at which it ends. Keeping that keeps all before it.
    last: NodeId,
    until: Duration,
    owner: u64,
}

#[derive(Debug, Default)]
pub(super) struct Retention {
    /// The oldest is first.
    contexts: Vec<Context>,
    ends: HashSet<NodeId>,
}

impl Retention {
    pub fn keeps(&self, node: NodeId) -> bool {
        self.ends.contains(&node)
    }

    /// `path` is the context's nodes. It replaces its own earlier turns, unless they last longer.
    pub fn add(&mut self, path: &[NodeId], until: Duration, owner: u64) {
        let Some(&last) = path.last() else { return };
        let path: HashSet<_> = path.iter().collect();
        self.keep_if(|own| own.until > until || !path.contains(&own.last));
        if self.ends.insert(last) {
            self.contexts.push(Context { last, until, owner });
        }
    }

    pub fn remove(&mut self, nodes: &[NodeId]) {
        let nodes: HashSet<_> = nodes.iter().collect();
        self.keep_if(|own| !nodes.contains(&own.last));
    }

    /// Ends the contexts whose time is up. While the rest exceed their share, it ends the oldest of
    /// the owner who has the most of what is short, so that one owner cannot displace another's.
    pub fn enforce(&mut self, history: &History, pool_blocks: usize, now: Duration) {
        self.keep_if(|own| own.until > now && history.resolve(own.last).is_some());
        let share = pool_blocks / POOL_DIVISOR;
        let mut by_owner = HashMap::<u64, (usize, Vec<(NodeId, usize)>)>::default();
        let (mut counted, mut ended) = (HashSet::default(), Vec::new());
        // A shared prefix counts for the newest context, since that is the last to be ended.
        for context in self.contexts.iter().rev() {
            let nodes = uncounted_nodes(history, context.last, &counted);
            let blocks: usize = nodes.iter().map(|&id| history[id].len()).sum();
            if blocks > share {
                ended.push(context.last);
                continue;
            }
            counted.extend(nodes);
            let (total, own) = by_owner.entry(context.owner).or_default();
            *total += blocks;
            own.push((context.last, blocks));
        }
        let mut total: usize = by_owner.values().map(|(blocks, _)| blocks).sum();
        while (total > share || self.contexts.len() - ended.len() > CONTEXTS_MAX)
            && let Some((_, (owned, own))) =
                (by_owner.iter_mut()).max_by_key(|(owner, (blocks, own))| {
                    (if total > share { *blocks } else { 0 }, own.len(), **owner)
                })
            && let Some((last, blocks)) = own.pop()
        {
            (*owned, total) = (*owned - blocks, total - blocks);
            ended.push(last);
        }
        self.remove(&ended);
    }

    fn keep_if(&mut self, test: impl Fn(&Context) -> bool) {
        for ended in self.contexts.extract_if(.., |own| !test(own)) {
            self.ends.remove(&ended.last);
        }
    }
}

fn uncounted_nodes(
    history: &History,
    last: NodeId,
    counted: &HashSet<NodeIndex>,
) -> Vec<NodeIndex> {
    let ancestry = std::iter::successors(history.resolve(last), |&id| history[id].parent);
    ancestry.take_while(|id| !counted.contains(id)).collect()
}
