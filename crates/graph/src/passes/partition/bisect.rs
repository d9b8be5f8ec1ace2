//! Numbers a graph's nodes so that each stretch of them has few edges to the others.

use sprs::linalg::ordering::{cuthill_mckee_custom, order, start};
use sprs::{CsMatI, CsMatViewI, TriMatI};

/// A graph is given up on if its first cut takes more than one in this many edges.
const WORST_CUT: usize = 4;
const OUTSIDE: u32 = u32::MAX;

type Adjacency = CsMatI<u32, u32, usize>;

/// Starts each component at the first of its nodes in a list. The library's own choices take quadratic time on a graph
/// of many components.
struct FirstOf<I>(I);

impl<I: Iterator<Item = u32>> start::Strategy<u32, u32, usize> for FirstOf<I> {
    fn find_start_vertex(&mut self, visited: &[bool], _: &[usize], _: &CsMatViewI<'_, u32, u32, usize>) -> usize {
        let mut nodes = self.0.by_ref().map(|node| node as usize);
        nodes.find(|&node| !visited[node]).expect("the list has every node")
    }
}

/// The Cuthill-McKee order from one end of each component. A first sweep finds that end.
fn end_to_end(graph: &Adjacency) -> Vec<u32> {
    let sweep = |starts: Vec<u32>| {
        let ordering = cuthill_mckee_custom(graph.view(), FirstOf(starts.into_iter()), order::Reversed::new());
        ordering.perm.vec()
    };
    sweep(sweep((0..graph.rows() as u32).collect()))
}

/// The edges among some nodes, which are numbered by their place in `nodes`.
fn among(graph: &Adjacency, nodes: &[u32]) -> Adjacency {
    let mut places = vec![OUTSIDE; graph.rows()];
    nodes
        .iter()
        .zip(0..)
        .for_each(|(&node, place)| places[node as usize] = place);
    let (mut starts, mut neighbors) = (vec![0], Vec::new());
    for &node in nodes {
        let own = &graph.indices()[graph.indptr().outer_inds_sz(node as usize)];
        let first = neighbors.len();
        neighbors.extend(
            own.iter()
                .map(|&other| places[other as usize])
                .filter(|&place| place != OUTSIDE),
        );
        neighbors[first..].sort_unstable();
        starts.push(neighbors.len());
    }
    let ones = vec![1; neighbors.len()];
    Adjacency::new((nodes.len(), nodes.len()), starts, neighbors, ones)
}

/// Cuts a graph in two, at a multiple of `size`. Each half comes with the nodes that it has.
fn halves(graph: &Adjacency, size: usize) -> [(Vec<u32>, Adjacency); 2] {
    let order = end_to_end(graph);
    let (first, second) = order.split_at(order.len().div_ceil(size) / 2 * size);
    [first, second].map(|nodes| (nodes.to_vec(), among(graph, nodes)))
}

fn join(halves: [(Vec<u32>, Adjacency); 2], size: usize) -> Vec<u32> {
    let ordered = |(nodes, graph): (Vec<u32>, Adjacency)| -> Vec<u32> {
        if nodes.len() <= size {
            return nodes;
        }
        let order = join(self::halves(&graph, size), size);
        order.into_iter().map(|place| nodes[place as usize]).collect()
    };
    halves.into_iter().flat_map(ordered).collect()
}

/// The nodes in parts of `size`, by halving again and again. There must be more than one part.
pub fn partition(nodes: usize, edges: impl Iterator<Item = [usize; 2]>, size: usize) -> Option<Vec<u32>> {
    let mut entries = TriMatI::<u32, u32>::new((nodes, nodes));
    for [from, to] in edges.filter(|[from, to]| from != to) {
        entries.add_triplet(from, to, 1);
        entries.add_triplet(to, from, 1);
    }
    let graph: Adjacency = entries.to_csr();
    let halves = halves(&graph, size);
    let cut = graph.nnz() - halves[0].1.nnz() - halves[1].1.nnz();
    (cut * WORST_CUT <= graph.nnz()).then(|| join(halves, size))
}
