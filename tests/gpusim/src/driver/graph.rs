//! CUDA graphs: building, instantiating, updating and launching them.

use std::mem::discriminant;

use super::capture::Capture;
use super::copy::{Copy3d, Memset};
use super::launch::KernelNode;
use super::order::Clock;
use super::work::Work;
use super::{Current, Handle, Out, allocating, call, in_context, items, new_handle, offer, put};
use crate::fault::{Result, Status, ensure};

#[derive(Clone)]
pub struct Node {
    handle: Handle,
    work: Work,
    /// Indices of nodes.
    pub dependencies: Vec<usize>,
}

#[derive(Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub capture: Option<Capture>,
}

impl Graph {
    pub fn add(&mut self, work: Work, dependencies: Vec<usize>) -> usize {
        self.nodes.push(Node { handle: new_handle(), work, dependencies });
        self.nodes.len() - 1
    }
}

fn index_of(nodes: &[Node], handle: Handle) -> Result<usize> {
    let foreign = |_| Status::InvalidValue.because("the node is not in the graph");
    nodes.binary_search_by_key(&handle, |node| node.handle).map_err(foreign)
}

#[derive(Default)]
pub struct Executable {
    nodes: Vec<Node>,
    /// Each node's index and timeline, in an order that respects the dependencies.
    schedule: Vec<(usize, Handle)>,
    /// The end of the last launch, which the next one waits for.
    clock: Clock,
}

impl Executable {
    fn new(nodes: Vec<Node>) -> Result<Self> {
        let mut schedule = Vec::new();
        let mut is_scheduled = vec![false; nodes.len()];
        // A node continues the timeline of a dependency that nothing else has continued.
        let mut open_timelines = vec![None; nodes.len()];
        while schedule.len() < nodes.len() {
            let before = schedule.len();
            for (index, Node { dependencies, .. }) in nodes.iter().enumerate() {
                if !is_scheduled[index] && dependencies.iter().all(|&other| is_scheduled[other]) {
                    let inherited = dependencies.iter().find_map(|&other| open_timelines[other].take());
                    let timeline = inherited.unwrap_or_else(new_handle);
                    (is_scheduled[index], open_timelines[index]) = (true, Some(timeline));
                    schedule.push((index, timeline));
                }
            }
            ensure!(schedule.len() > before, InvalidValue, "the graph has a cycle");
        }
        Ok(Self { nodes, schedule, clock: Clock::default() })
    }

    fn run(&mut self, current: &mut Current, start: Clock) {
        self.clock.merge(&start);
        let mut clocks = vec![self.clock.clone(); self.nodes.len()];
        for &(index, timeline) in &self.schedule {
            let mut clock = std::mem::take(&mut clocks[index]);
            self.nodes[index].dependencies.iter().for_each(|&other| clock.merge(&clocks[other]));
            current.run(timeline, &mut clock, &self.nodes[index].work);
            self.clock.merge(&clock);
            clocks[index] = clock;
        }
    }
}

fn required<T>(parameters: Option<&T>) -> Result<&T> {
    parameters.ok_or_else(|| Status::InvalidValue.because("the node's parameters are null"))
}

/// # Safety
/// `dependencies` points to `count` handles.
unsafe fn add_node(
    node: Out<Handle>,
    graph: Handle,
    (dependencies, count): (*const Handle, usize),
    work: impl FnOnce(&mut Current) -> Result<Work>,
) -> Status {
    allocating(|current| {
        let work = work(current)?;
        current.validate(&work)?;
        let graph = current.graphs.get(graph)?;
        // SAFETY: the caller's promise.
        let handles = unsafe { items(dependencies, count) };
        let dependencies =
            handles.iter().map(|&handle| index_of(&graph.nodes, handle)).collect::<Result<Vec<_>>>()?;
        let is_repeated = (1..count).any(|place| handles[..place].contains(&handles[place]));
        ensure!(!is_repeated, InvalidValue, "a dependency is listed twice");
        let index = graph.add(work, dependencies);
        put(node, graph.nodes[index].handle)
    })
}

fn set_node(executable: Handle, node: Handle, work: impl FnOnce(&mut Current) -> Result<Work>) -> Status {
    in_context(|current| {
        let work = work(current)?;
        current.validate(&work)?;
        let nodes = &mut current.executables.get(executable)?.nodes;
        let index = index_of(nodes, node)?;
        ensure!(
            discriminant(&nodes[index].work) == discriminant(&work),
            InvalidValue,
            "the node is of another kind"
        );
        nodes[index].work = work;
        Ok(())
    })
}

/// The two entry points for a kind of node: to add one to a graph, and to change one in an executable.
macro_rules! node_kind {
    ($add:ident, $set:ident, $parameters:ty) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $add(
            node: Out<Handle>,
            graph: Handle,
            dependencies: *const Handle,
            count: usize,
            parameters: Option<&$parameters>,
        ) -> Status {
            // SAFETY: the caller passes `count` handles, and parameters whose pointers are valid.
            unsafe {
                add_node(node, graph, (dependencies, count), |current| required(parameters)?.work(current))
            }
        }

        #[allow(unused_unsafe, reason = "a memset has no host pointers")]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $set(
            executable: Handle,
            node: Handle,
            parameters: Option<&$parameters>,
        ) -> Status {
            set_node(executable, node, |current| {
                current.settings.allow("cuGraphExecNodeSetParams")?;
                // SAFETY: the caller passes parameters whose pointers are valid.
                unsafe { required(parameters)?.work(current) }
            })
        }
    };
}

node_kind!(cuGraphAddKernelNode_v2, cuGraphExecKernelNodeSetParams_v2, KernelNode);
node_kind!(cuGraphAddMemcpyNode, cuGraphExecMemcpyNodeSetParams, Copy3d);
node_kind!(cuGraphAddMemsetNode, cuGraphExecMemsetNodeSetParams, Memset);

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGraphAddEmptyNode(
    node: Out<Handle>,
    graph: Handle,
    dependencies: *const Handle,
    count: usize,
) -> Status {
    // SAFETY: the caller passes `count` handles.
    unsafe { add_node(node, graph, (dependencies, count), |_| Ok(Work::Nothing)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGraphAddDependencies_v2(
    graph: Handle,
    from: *const Handle,
    to: *const Handle,
    edges: *const [u8; 8],
    count: usize,
) -> Status {
    call(|driver| {
        driver.settings.allow("cuGraphAddDependencies")?;
        let nodes = &mut driver.graphs.get(graph)?.nodes;
        // SAFETY: the caller passes `count` handles in each list.
        for (number, (&from, &to)) in unsafe { items(from, count).iter().zip(items(to, count)) }.enumerate() {
            let (from, to) = (index_of(nodes, from)?, index_of(nodes, to)?);
            // SAFETY: unless it is null, the list has an item for each edge. Its third byte is the edge's type.
            let is_programmatic = !edges.is_null() && unsafe { (*edges.add(number))[2] } == 1;
            let waits = matches!(&nodes[to].work, Work::Kernel { kernel, .. } if kernel.overlaps);
            ensure!(
                !is_programmatic || waits,
                InvalidValue,
                "missing wait: an edge lets a kernel start early"
            );
            ensure!(!nodes[to].dependencies.contains(&from), InvalidValue, "the dependency exists already");
            nodes[to].dependencies.push(from);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphCreate(graph: Out<Handle>, _flags: u32) -> Status {
    call(|driver| {
        driver.settings.staged.allocate().and_then(|()| put(graph, driver.graphs.add(Graph::default())))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> Status {
    call(|driver| driver.graphs.remove(graph).map(drop))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGraphGetNodes(graph: Handle, handles: *mut Handle, count: &mut usize) -> Status {
    call(|driver| {
        let nodes = &driver.graphs.get(graph)?.nodes;
        *count = if handles.is_null() { nodes.len() } else { nodes.len().min(*count) };
        for (index, node) in nodes.iter().enumerate().take(if handles.is_null() { 0 } else { *count }) {
            // SAFETY: the caller's list has room for `count` handles.
            unsafe { handles.add(index).write(node.handle) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, _flags: u64) -> Status {
    allocating(|current| {
        current.settings.allow("cuGraphInstantiate")?;
        let instance = Executable::new(current.graphs.get(graph)?.nodes.clone())?;
        put(executable, current.executables.add(instance))
    })
}

/// `CUgraphExecUpdateResultInfo`.
#[repr(C)]
struct UpdateOutcome {
    result: u32,
    nodes: [Handle; 2],
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecUpdate_v2(executable: Handle, graph: Handle, outcome: Out<UpdateOutcome>) -> Status {
    const TOPOLOGY_CHANGED: u32 = 2;
    in_context(|current| {
        let (old, new) = (&mut current.executables.get(executable)?.nodes, &current.graphs.get(graph)?.nodes);
        let is_alike = |(old, new): (&Node, &Node)| {
            old.dependencies == new.dependencies && discriminant(&old.work) == discriminant(&new.work)
        };
        let fits = old.len() == new.len() && old.iter().zip(new).all(is_alike);
        offer(outcome, UpdateOutcome { result: if fits { 0 } else { TOPOLOGY_CHANGED }, nodes: [0; 2] });
        ensure!(fits, GraphUpdateFailure, "");
        old.iter_mut().zip(new).for_each(|(old, new)| old.work = new.work.clone());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: Handle) -> Status {
    call(|driver| driver.executables.remove(executable).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphUpload(executable: Handle, stream: Handle) -> Status {
    in_context(|current| current.executables.get(executable).map(drop).and(current.stream(stream).map(drop)))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> Status {
    allocating(|current| {
        current.settings.allow("cuGraphLaunch")?;
        current.forbid_capturing(stream, "launching a graph")?;
        let start = current.clock(stream)?;
        let mut instance = current.executables.remove(executable)?;
        instance.run(current, start);
        let end = instance.clock.clone();
        current.executables.0.insert(executable, instance);
        current.stream(stream)?.clock = end;
        Ok(())
    })
}
