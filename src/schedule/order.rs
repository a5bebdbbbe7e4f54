//! The kernel DAG, and an order for it that follows the user's program.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use fusegraph_codegen::ir::KernelKind;
use petgraph::Direction::Incoming;
use petgraph::graph::{DiGraph, NodeIndex};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Step, fallible};
use crate::fuse::{Motion, Work};

/// With more writers of one buffer than this, the last waits for the others and readers wait for it alone.
/// An edge from each writer to each reader would be quadratic.
const MANY_WRITERS: usize = 8;

/// A step outside all loops, with the earlier ones whose results it needs.
pub(super) struct Ordered {
    pub step: Step,
    pub needs: Vec<usize>,
    /// It sets or reads the failure flag that in-place updates wait on. Each stream has its own, so it takes the first.
    pub is_pinned: bool,
}

/// Launches and then loops, with an edge from each to those in the same scope that need it.
struct Items<'w> {
    work: &'w Work,
    graph: DiGraph<(), ()>,
    /// The items of each loop's body, and last those outside all loops.
    scopes: Vec<Vec<NodeIndex>>,
}

pub(super) fn order(work: &Work) -> Vec<Ordered> {
    let items = Items::new(work);
    let order = items.sorted(work.loops.len());
    let mut places = vec![0; items.graph.node_count()];
    order.iter().enumerate().for_each(|(place, item)| places[item.index()] = place);
    let needs =
        |item| items.graph.neighbors_directed(item, Incoming).map(|need| places[need.index()]).collect();
    let mut pinned = FxHashSet::from_iter(fallible(work).into_iter().map(|launch| items.path(launch)[0]));
    if !pinned.is_empty() {
        pinned.extend(work.donations.iter().map(|donation| NodeIndex::new(donation.launch)));
    }
    let ordered = |&item: &NodeIndex| Ordered {
        step: items.step(item),
        needs: needs(item),
        is_pinned: pinned.contains(&item),
    };
    order.iter().map(ordered).collect()
}

impl<'w> Items<'w> {
    fn new(work: &'w Work) -> Self {
        let mut items = Self { work, graph: DiGraph::new(), scopes: vec![Vec::new(); work.loops.len() + 1] };
        let scopes =
            work.launches.iter().map(|launch| launch.scope).chain(work.loops.iter().map(|it| it.scope));
        scopes
            .for_each(|scope| items.scopes[scope.unwrap_or(work.loops.len())].push(items.graph.add_node(())));

        let arguments = || {
            work.launches.iter().enumerate().flat_map(|(number, launch)| {
                let kernel = &work.kernels[launch.kernel];
                launch
                    .arguments
                    .iter()
                    .zip(&kernel.buffers)
                    .map(move |(argument, formal)| (number, kernel, argument, formal.written))
            })
        };
        let mut writers = vec![Vec::new(); work.buffers.len()];
        arguments()
            .filter(|it| it.3)
            .for_each(|(number, _, argument, _)| writers[argument.buffer].push((number, argument)));
        // Only a concat has so many. Its pieces are in one scope, where no launch needs a later one.
        for writers in writers.iter_mut().filter(|writers| writers.len() > MANY_WRITERS) {
            let last = writers[writers.len() - 1].0;
            writers.drain(..writers.len() - 1).for_each(|(writer, _)| items.connect(writer, last));
        }
        for (reader, kernel, argument, written) in arguments() {
            // A scatter goes over what others wrote, and a loop over a carry's initial value, even one
            // that it never reads. All other writers of a buffer have parts of their own.
            if written && !matches!(kernel.kind, KernelKind::Scatter(_)) && !argument.moves(Motion::Next) {
                continue;
            }
            for &(writer, target) in &writers[argument.buffer] {
                // A carry is read as the step before left it.
                if !(argument.moves(Motion::Current) && target.moves(Motion::Next)) {
                    items.connect(writer, reader);
                }
            }
        }

        // An in-place update follows the readers of the old value. It follows what can fail through the first update.
        let updaters: FxHashMap<usize, usize> = work.donations.iter().map(|it| (it.old, it.launch)).collect();
        for (reader, _, argument, _) in arguments() {
            updaters.get(&argument.buffer).into_iter().for_each(|&updater| items.connect(reader, updater));
        }
        if let ([first, rest @ ..], fallible @ [_, ..]) = (&work.donations[..], &fallible(work)[..]) {
            fallible.iter().for_each(|&launch| items.connect(launch, first.launch));
            rest.iter().for_each(|donation| items.connect(first.launch, donation.launch));
        }
        items
    }

    /// A launch and the loops around it, outermost first.
    fn path(&self, launch: usize) -> Vec<NodeIndex> {
        let loops =
            std::iter::successors(self.work.launches[launch].scope, |&scope| self.work.loops[scope].scope);
        let mut path: Vec<_> =
            [launch].into_iter().chain(loops.map(|scope| self.work.launches.len() + scope)).collect();
        path.reverse();
        path.into_iter().map(NodeIndex::new).collect()
    }

    /// Puts one launch before another, at the scope where their loops part.
    fn connect(&mut self, earlier: usize, later: usize) {
        if let Some((a, b)) = self.path(earlier).into_iter().zip(self.path(later)).find(|(a, b)| a != b) {
            self.graph.add_edge(a, b, ());
        }
    }

    /// The items of a scope in an order that respects the edges. Loops wait until nothing else can
    /// run, and then all go together, which makes independent loops neighbours.
    fn sorted(&self, scope: usize) -> Vec<NodeIndex> {
        let items = &self.scopes[scope];
        let count = |item| self.graph.neighbors_directed(item, Incoming).count();
        let mut waiting: FxHashMap<_, _> = items.iter().map(|&item| (item, count(item))).collect();
        let key = |item: NodeIndex| {
            Reverse((self.work.launches.get(item.index()).map_or(usize::MAX, |it| it.rank), item))
        };
        let mut ready: BinaryHeap<_> =
            items.iter().filter(|item| waiting[item] == 0).map(|&item| key(item)).collect();
        let mut order = Vec::with_capacity(items.len());
        while let Some(Reverse((rank, item))) = ready.pop() {
            let start = order.len();
            order.push(item);
            if rank == usize::MAX {
                order.extend(std::iter::from_fn(|| ready.pop()).map(|Reverse((_, item))| item));
            }
            for next in order[start..].iter().flat_map(|&item| self.graph.neighbors(item)) {
                let count = waiting.entry(next).or_default();
                *count -= 1;
                if *count == 0 {
                    ready.push(key(next));
                }
            }
        }
        order
    }

    fn step(&self, item: NodeIndex) -> Step {
        match item.index().checked_sub(self.work.launches.len()) {
            None => Step::Launch(item.index()),
            Some(scope) => {
                Step::Loop(scope, self.sorted(scope).into_iter().map(|item| self.step(item)).collect())
            }
        }
    }
}
