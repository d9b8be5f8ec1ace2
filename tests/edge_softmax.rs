//! Edge softmax, as DGL users call it.

use zellige::prelude::*;

use crate::support::*;

const IDS: [DType; 2] = [DType::I32, DType::I64];

#[test]
fn a_complete_graph_is_a_dense_softmax() {
    const NODES: usize = 5;
    let ends = |end: fn(usize) -> usize, ids| Tensor::from_fn(&[NODES * NODES], |edge| end(edge) as i64).cast(ids);
    for (options, ids) in targets().flat_map(|options| IDS.map(|ids| (options.clone(), ids))) {
        let graph = HomoGraph::new(ends(|edge| edge / NODES, ids), ends(|edge| edge % NODES, ids)).unwrap();
        for features in [&[1][..], &[1, 3], &[3, 4, 5]] {
            let logits = random(&[&[NODES * NODES], features].concat(), 1);
            for (norm_by, dim) in [(NormBy::Src, 1), (NormBy::Dst, 0)] {
                let square = [&[NODES, NODES], features].concat();
                let dense = with_gradient(&options, |[logits]| logits.reshape(&square).softmax(dim), [&logits]);
                assert_all_close(
                    &with_gradient(&options, |[logits]| graph.edge_softmax(logits, norm_by), [&logits]),
                    &dense,
                );
                let at_run_time = |[logits, edges]: [Value; 2]| edge_softmax(edges, logits, norm_by, None);
                assert_all_close(
                    &with_gradient(&options, at_run_time, [&logits, graph.edge_index()]),
                    &dense,
                );
            }
        }
    }
}

#[test]
fn a_group_spans_relations() {
    let (src, dst) = ([0, 1, 2, 0, 1, 2, 0, 1, 2], [0, 0, 0, 1, 1, 1, 2, 2, 2]);
    let graph = HeteroGraph::new([(("A", "AB", "B"), src, dst), (("B", "BB", "B"), src, dst)]).unwrap();
    let e = std::f64::consts::E;
    for options in targets() {
        let forward = |[ab, bb]: [Value; 2]| {
            graph
                .edge_softmax([("AB", ab), ("BB", bb)], NormBy::Dst)
                .into_values()
                .collect::<Vec<_>>()
        };
        let outputs = checked(&options, forward, [&floats(&[2.; 9]), &floats(&[1.; 9])]);
        assert_close(&outputs[0], &[e * e / (3.0 * (e * e + e)); 9]);
        assert_close(&outputs[1], &[e / (3.0 * (e * e + e)); 9]);
    }
}

#[test]
fn a_heterogeneous_graph_equals_its_homogeneous_form() {
    for (options, ids) in targets().flat_map(|options| IDS.map(|ids| (options.clone(), ids))) {
        let relation = |triple, src: &[i64], dst: &[i64]| (triple, index(src).cast(ids), index(dst).cast(ids));
        let graph = HeteroGraph::new([
            relation(("user", "follows", "user"), &[0, 1, 2, 1, 1], &[0, 0, 1, 1, 2]),
            relation(("user", "plays", "game"), &[0, 1, 2, 1], &[0, 0, 1, 1]),
            relation(("user", "wishes", "game"), &[0, 1, 1], &[0, 0, 1]),
            relation(("developer", "develops", "game"), &[0, 1, 0], &[0, 1, 1]),
        ])
        .unwrap();
        let (merged, node_types, edge_types) = graph.to_homogeneous();
        assert_eq!(merged.to_heterogeneous(&node_types, &edge_types).unwrap(), graph);
        assert_eq!(merged.edge_index().dtype(), ids);

        let spans = [
            ("develops", 0..3),
            ("follows", 3..8),
            ("plays", 8..12),
            ("wishes", 12..15),
        ];
        let logits = random(&[15, 2], 1);
        for norm_by in [NormBy::Src, NormBy::Dst] {
            let typed = |[logits]: [Value; 1]| {
                let scores = graph.edge_softmax(
                    spans.clone().map(|(name, edges)| (name, logits.slice(0, edges))),
                    norm_by,
                );
                concat(
                    &["follows", "plays"].map(|name| scores[graph.canonical(name).unwrap()]),
                    0,
                )
            };
            let untyped = |[logits]: [Value; 1]| merged.edge_softmax(logits, norm_by).slice(0, 3..12);
            assert_all_close(
                &with_gradient(&options, typed, [&logits]),
                &with_gradient(&options, untyped, [&logits]),
            );
        }
    }
}
