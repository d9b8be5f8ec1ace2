//! DGL's graphs and `edge_softmax`.

use std::collections::BTreeMap;

use zellige_data::{DType, MAX_ELEMENTS};
use zellige_graph::ops::{Keys, concat, constant};
use zellige_graph::{Error, Result, Tensor, Value, call, ensure, refuse};

/// The end of an edge whose node it is normalised with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NormBy {
    /// Among the edges that leave one node.
    Src,
    /// Among the edges that enter one node.
    #[default]
    Dst,
}

/// The softmax of `logits`, `[edges, ...]`, among the edges that share a node. `edge_index` is `[2, edges]`,
/// with sources first.
#[track_caller]
pub fn edge_softmax(edge_index: Value, logits: Value, norm_by: NormBy, num_nodes: impl Into<Option<usize>>) -> Value {
    call("edge_softmax", || {
        let edges = logits.size(0);
        ensure!(
            edge_index.shape() == [2, edges],
            "edge_index is {}, but {} needs [2, {edges}]",
            edge_index.ty(),
            logits.ty()
        );
        let num_nodes = num_nodes.into();
        let src = Keys::new(edge_index.select(0, 0)).called("edge_index[0]");
        let dst = Keys::new(edge_index.select(0, 1)).called("edge_index[1]");
        let (shared, other) = match norm_by {
            NormBy::Src => (src, dst),
            NormBy::Dst => (dst, src),
        };
        // The other end only has to be a node, so its greatest id must not decide a size.
        other.below(num_nodes.unwrap_or(MAX_ELEMENTS));
        shared.softmax(logits, 0, num_nodes)
    })
}

fn invalid<T>(reason: String) -> Result<T> {
    Err(Error::BadArgument {
        op: "graph".into(),
        reason,
    })
}

/// A graph with one kind of node and one kind of edge. Inside a model it is a compile-time constant.
#[derive(Clone, Debug, PartialEq)]
pub struct HomoGraph {
    edge_index: Tensor,
    num_nodes: usize,
}

impl HomoGraph {
    /// A graph from the i32 or i64 ends of its edges. It has `max(id) + 1` nodes.
    pub fn new(src: impl Into<Tensor>, dst: impl Into<Tensor>) -> Result<Self> {
        let (src, dst) = (src.into(), dst.into());
        if src.ty() != dst.ty() || src.shape().len() != 1 || !src.dtype().is_integer() {
            return invalid(format!(
                "the ends of the edges are {} and {}, not two like lists of integers",
                src.ty(),
                dst.ty()
            ));
        }
        let ids = [src.to_vec::<i64>(), dst.to_vec()].concat();
        if let Some(position) = ids.iter().position(|&id| !(0..i32::MAX.into()).contains(&id)) {
            return invalid(format!(
                "edge {} has the node id {}",
                position % src.len(),
                ids[position]
            ));
        }
        let num_nodes = ids.iter().max().map_or(0, |&id| id as usize + 1);
        Ok(Self {
            edge_index: Tensor::new(&[2, src.len()], &ids)?.cast(src.dtype()),
            num_nodes,
        })
    }

    /// The number of nodes.
    pub fn num_nodes(&self) -> usize {
        self.num_nodes
    }

    /// The number of edges.
    pub fn num_edges(&self) -> usize {
        self.edge_index.shape()[1]
    }

    /// The edges as `[2, edges]`, with sources first.
    pub fn edge_index(&self) -> &Tensor {
        &self.edge_index
    }

    /// The sources and the destinations of the edges.
    pub fn edges(&self) -> [Vec<i64>; 2] {
        let mut src = self.edge_index.to_vec();
        let dst = src.split_off(self.num_edges());
        [src, dst]
    }

    /// Inside a model, [`edge_softmax`] on this graph.
    #[track_caller]
    pub fn edge_softmax(&self, logits: Value, norm_by: NormBy) -> Value {
        edge_softmax(constant(self.edge_index.clone()), logits, norm_by, self.num_nodes)
    }

    /// Undoes [`HeteroGraph::to_homogeneous`], given the name of each node's type and of each edge's relation.
    /// Nodes and edges keep their order within their type.
    pub fn to_heterogeneous(&self, node_types: &[&str], edge_types: &[&str]) -> Result<HeteroGraph> {
        if (node_types.len(), edge_types.len()) != (self.num_nodes, self.num_edges()) {
            return invalid(format!(
                "{} nodes and {} edges each need a type",
                self.num_nodes,
                self.num_edges()
            ));
        }
        let mut counts: BTreeMap<String, usize> = BTreeMap::new();
        let mut local_ids = Vec::new();
        for &node_type in node_types {
            let count = counts.entry(node_type.into()).or_default();
            local_ids.push(*count as i64);
            *count += 1;
        }
        let mut ends: BTreeMap<(&str, &str, &str), [Vec<i64>; 2]> = BTreeMap::new();
        let [src, dst] = self.edges();
        for (edge, &name) in edge_types.iter().enumerate() {
            let nodes = [src[edge] as usize, dst[edge] as usize];
            let lists = ends
                .entry((node_types[nodes[0]], name, node_types[nodes[1]]))
                .or_default();
            lists
                .iter_mut()
                .zip(nodes)
                .for_each(|(list, node)| list.push(local_ids[node]));
        }
        let ids = |list: Vec<i64>| Tensor::from(list).cast(self.edge_index.dtype());
        let graph = HeteroGraph::new(
            ends.into_iter()
                .map(|(triple, [src, dst])| (triple, ids(src), ids(dst))),
        )?;
        Ok(HeteroGraph {
            node_counts: counts,
            ..graph
        })
    }
}

/// A relation's full name: (source type, name, destination type).
pub type Relation = (String, String, String);

/// A relation as a caller names it: by its short name, if that is unique, or by its triple.
#[derive(Clone, Copy, Debug)]
pub enum EdgeType<'a> {
    /// The middle of the triple.
    Name(&'a str),
    /// (source type, name, destination type)
    Triple(&'a str, &'a str, &'a str),
}

impl<'a> From<&'a str> for EdgeType<'a> {
    fn from(name: &'a str) -> Self {
        Self::Name(name)
    }
}

impl<'a> From<(&'a str, &'a str, &'a str)> for EdgeType<'a> {
    fn from((src, name, dst): (&'a str, &'a str, &'a str)) -> Self {
        Self::Triple(src, name, dst)
    }
}

/// A graph with typed nodes and several relations. Node ids count within their type.
///
/// ```
/// use zellige::prelude::*;
///
/// let graph = HeteroGraph::new([
///     (("user", "plays", "game"), vec![0, 1], vec![0, 0]),
///     (("developer", "develops", "game"), vec![0, 0], vec![0, 1]),
/// ])?;
/// let mut model = inference_model(|[plays, develops]| {
///     let scores = graph.edge_softmax([("plays", plays), ("develops", develops)], NormBy::Dst);
///     scores.into_values().collect::<Vec<_>>() // by sorted triple
/// });
/// let outputs = model.call([&Tensor::from([0f32, 0.]), &Tensor::from([0f32, 5.])])?;
/// assert_eq!(outputs[0].to_vec::<f32>(), [1. / 3., 1.]);
/// # Ok::<(), zellige::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct HeteroGraph {
    relations: BTreeMap<Relation, HomoGraph>,
    node_counts: BTreeMap<String, usize>,
}

impl HeteroGraph {
    /// A graph from each relation's triple, sources and destinations.
    pub fn new<'a, T: Into<Tensor>>(
        relations: impl IntoIterator<Item = ((&'a str, &'a str, &'a str), T, T)>,
    ) -> Result<Self> {
        let mut graph = Self {
            relations: BTreeMap::new(),
            node_counts: BTreeMap::new(),
        };
        for ((src_type, name, dst_type), src, dst) in relations {
            let edges = HomoGraph::new(src, dst)?;
            for (node_type, ids) in [src_type, dst_type].into_iter().zip(edges.edges()) {
                let count = graph.node_counts.entry(node_type.into()).or_default();
                *count = ids.iter().fold(*count, |count, &id| count.max(id as usize + 1));
            }
            if graph
                .relations
                .insert((src_type.into(), name.into(), dst_type.into()), edges)
                .is_some()
            {
                return invalid(format!("the relation ({src_type}, {name}, {dst_type}) is given twice"));
            }
        }
        Ok(graph)
    }

    /// The relations in sorted order, with their edges.
    pub fn relations(&self) -> &BTreeMap<Relation, HomoGraph> {
        &self.relations
    }

    /// The node types in sorted order, with the number of nodes of each.
    pub fn node_counts(&self) -> &BTreeMap<String, usize> {
        &self.node_counts
    }

    /// The full name of a relation.
    pub fn canonical<'a>(&self, edge_type: impl Into<EdgeType<'a>>) -> Result<&Relation> {
        let edge_type = edge_type.into();
        let mut found = self.relations.keys().filter(|(src, name, dst)| match edge_type {
            EdgeType::Name(short) => name == short,
            EdgeType::Triple(a, b, c) => [src, name, dst] == [a, b, c],
        });
        match (found.next(), found.next()) {
            (Some(relation), None) => Ok(relation),
            (None, _) => invalid(format!("there is no relation {edge_type:?}")),
            _ => invalid(format!("several relations match {edge_type:?}; give the triple")),
        }
    }

    /// One graph of all nodes and edges, in sorted order of their types, with the type of each node and the
    /// relation name of each edge.
    pub fn to_homogeneous(&self) -> (HomoGraph, Vec<&str>, Vec<&str>) {
        let node_types = self
            .node_counts
            .iter()
            .flat_map(|(name, &count)| std::iter::repeat_n(&name[..], count));
        let edge_types = self
            .relations
            .iter()
            .flat_map(|(triple, edges)| std::iter::repeat_n(&triple.1[..], edges.num_edges()));
        (self.merged(), node_types.collect(), edge_types.collect())
    }

    fn merged(&self) -> HomoGraph {
        let first_id = |node_type: &String| {
            self.node_counts
                .range::<String, _>(..node_type)
                .map(|(_, count)| count)
                .sum::<usize>()
        };
        let mut ends = [Vec::new(), Vec::new()];
        for ((src_type, _, dst_type), edges) in &self.relations {
            for ((all, own), first) in ends
                .iter_mut()
                .zip(edges.edges())
                .zip([src_type, dst_type].map(first_id))
            {
                all.extend(own.iter().map(|id| id + first as i64));
            }
        }
        let num_nodes = self.node_counts.values().sum();
        let narrow = num_nodes <= i32::MAX as usize
            && self
                .relations
                .values()
                .all(|edges| edges.edge_index.dtype() == DType::I32);
        let ids = ends.concat();
        let edge_index = Tensor::from_fn(&[2, ends[0].len()], |position| ids[position]);
        HomoGraph {
            edge_index: edge_index.cast(if narrow { DType::I32 } else { DType::I64 }),
            num_nodes,
        }
    }

    /// Inside a model, [`edge_softmax`] across all relations, given logits for each.
    #[track_caller]
    pub fn edge_softmax<'a>(
        &self,
        logits: impl IntoIterator<Item = (impl Into<EdgeType<'a>>, Value)>,
        norm_by: NormBy,
    ) -> BTreeMap<Relation, Value> {
        call("edge_softmax", || {
            let mut given = BTreeMap::new();
            for (edge_type, logits) in logits {
                let relation = self.canonical(edge_type).unwrap_or_else(|error| crate::fail(error));
                ensure!(
                    given.insert(relation, logits).is_none(),
                    "{relation:?} has logits twice"
                );
            }
            let in_order = self
                .relations
                .iter()
                .map(|(relation, edges)| match given.get(relation) {
                    Some(&logits) if logits.size(0) == edges.num_edges() => logits,
                    _ => refuse(format!("{relation:?} needs logits for its {} edges", edges.num_edges())),
                });
            let scores = self
                .merged()
                .edge_softmax(concat(&in_order.collect::<Vec<_>>(), 0), norm_by);
            let mut end = 0;
            let split = self.relations.iter().map(|(relation, edges)| {
                end += edges.num_edges();
                (relation.clone(), scores.slice(0, end - edges.num_edges()..end))
            });
            split.collect()
        })
    }
}
