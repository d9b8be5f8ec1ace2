//! Weights that PyG saved.

use std::collections::BTreeMap;
use std::path::Path;

use zellige::files;
use zellige::prelude::*;

use crate::support::*;

type Tensors = BTreeMap<String, Tensor>;

fn fixture(name: &str) -> Tensors {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/pyg");
    files::read(folder.join(name)).unwrap().into_iter().collect()
}

/// The output of the model in `fixtures/pyg/make.py`, with these weights.
fn output(state_dict: &Tensors) -> zellige::Result<Tensor> {
    let weights = Weights::seeded(0);
    let gcn = nn::GcnConv::new(&weights, "gcn", 3, 3);
    let gat = nn::GatConv::new(&weights, "gat", 3, 2, 2);
    let sage = nn::SageConv::new(&weights, "sage", 4, 4);
    let gins = [
        nn::GinConv::new(&weights, "gins.0", &[4, 3, 3, 3]),
        nn::GinConv::new(&weights, "gins.1", &[3, 3, 3]),
    ];
    let head = nn::Linear::new(&weights, "head", 3, 2);

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    let arrays: Vec<_> = state_dict.iter().map(|(name, tensor)| (&name[..], tensor)).collect();
    files::write(&path, &arrays).unwrap();
    weights.load(&path)?;

    let forward = |[x, edges]: [Value; 2]| {
        let h = sage.forward(gat.forward(gcn.forward(x, edges), edges), edges);
        head.forward(gins.iter().fold(h, |h, gin| gin.forward(h, edges)))
    };
    let call = fixture("call.safetensors");
    Ok(checked(&Options::new(), forward, [&call["x"], &call["edge_index"]])[0].clone())
}

#[test]
fn the_layers_give_what_pyg_gave() {
    let saved = fixture("state_dict.safetensors");
    let mut older = saved.clone();
    let shared = older.remove("gat.lin.weight").unwrap();
    older.extend(["gat.lin_src.weight", "gat.lin_dst.weight"].map(|name| (name.into(), shared.clone())));
    let mut doubles = saved.clone();
    doubles
        .values_mut()
        .for_each(|tensor| *tensor = tensor.cast(DType::F64));

    let expected = fixture("call.safetensors")["out"].to_vec();
    for state_dict in [saved, older, doubles] {
        assert_within(&output(&state_dict).unwrap(), &expected, 1e-5, 1e-5);
    }
}

#[test]
fn a_state_dict_of_another_model_is_refused() {
    let cases = [
        ("gat.lin_edge.weight", [4, 3], "it has gat.lin_edge.weight"),
        ("gat.lin_dst.weight", [4, 3], "it has gat.lin_dst.weight"),
        ("gat.lin.weight", [3, 4], "its gat.weight is f32[3, 4]"),
        ("gins.0.nn.6.weight", [3, 3], "it has no gins.0.nn.1.weight"),
    ];
    for (name, shape, cause) in cases {
        let mut state_dict = fixture("state_dict.safetensors");
        state_dict.insert(name.into(), random(&shape, 0));
        assert_mentions(output(&state_dict).unwrap_err(), &[cause]);
    }
}
