//! Gives the tensors of a torch or PyG `state_dict` the names, shapes and types of these layers' parameters.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Parameter, Tensor};

/// How a parameter's name ends here, and in PyG. Matrices are `[outputs, inputs]` in both.
const ENDINGS: [(&str, &str); 8] = [
    ("weight", "lin.weight"),
    // Before PyG 2.5, GATConv held its one matrix under two names.
    ("weight", "lin_src.weight"),
    ("weight", "lin_dst.weight"),
    ("attention_src", "att_src"),
    ("attention_dst", "att_dst"),
    ("neighbors.weight", "lin_l.weight"),
    ("neighbors.bias", "lin_l.bias"),
    ("root.weight", "lin_r.weight"),
];

/// A tensor that matches no parameter stays as it is, for the caller to refuse.
pub(crate) fn adapt(mut tensors: BTreeMap<String, Tensor>, parameters: &[Parameter]) -> BTreeMap<String, Tensor> {
    let own_names = || parameters.iter().map(Parameter::name);
    let own_layers = Layers::of(own_names());
    let their_names: Vec<String> = tensors.keys().cloned().collect();
    let their_layers = Layers::of(their_names.iter().map(String::as_str));

    let mut adapted = BTreeMap::new();
    for parameter in parameters {
        let name = parameter.name();
        let mut names = vec![own_layers.renumbered(name, &their_layers).unwrap_or(name.into())];
        names.extend(pyg_names(name).filter(|other| own_names().all(|own| own != other)));
        let Some(tensor) = names.iter().find_map(|name| tensors.remove(name)) else {
            continue;
        };
        tensors.retain(|other, twin| !(names.contains(other) && *twin == tensor));
        adapted.insert(name.into(), fitted(tensor, &parameter.get()));
    }
    tensors.extend(adapted);
    tensors
}

fn pyg_names(name: &str) -> impl Iterator<Item = String> {
    let renamed = ENDINGS.iter().filter_map(move |(own, theirs)| {
        let layer = name.strip_suffix(own).filter(|layer| layer.ends_with('.'))?;
        Some(format!("{layer}{theirs}"))
    });
    let in_mlp = Numbered::parse(name).map(|Numbered { list, number, field }| format!("{list}.lins.{number}.{field}"));
    renamed.chain(in_mlp)
}

/// As in torch, floats take the model's type. PyG's attention vectors have a first axis of 1.
fn fitted(tensor: Tensor, own: &Tensor) -> Tensor {
    let tensor = match tensor.shape() {
        [1, rest @ ..] if rest == own.shape() => tensor.reshape(rest).unwrap_or(tensor),
        _ => tensor,
    };
    match tensor.dtype().is_float() && own.dtype().is_float() {
        true => tensor.cast(own.dtype()),
        false => tensor,
    }
}

/// A name such as `mlp.2.weight`.
struct Numbered<'a> {
    list: &'a str,
    number: usize,
    field: &'a str,
}

impl<'a> Numbered<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        let (layer, field) = name.rsplit_once('.')?;
        let (list, number) = layer.rsplit_once('.')?;
        let number = number.parse().ok()?;
        Some(Self { list, number, field })
    }
}

/// The numbers of the layers in each list.
struct Layers<'a>(BTreeMap<&'a str, BTreeSet<usize>>);

impl<'a> Layers<'a> {
    fn of(names: impl Iterator<Item = &'a str>) -> Self {
        let mut lists: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for Numbered { list, number, .. } in names.filter_map(Numbered::parse) {
            lists.entry(list).or_default().insert(number);
        }
        Self(lists)
    }

    /// torch's `Sequential` numbers its activations too, so lists of as many layers are matched in order.
    fn renumbered(&self, name: &str, theirs: &Layers<'_>) -> Option<String> {
        let Numbered { list, number, field } = Numbered::parse(name)?;
        let own = self.0.get(list)?;
        let theirs = theirs.0.get(list).filter(|theirs| theirs.len() == own.len())?;
        let (_, number) = own.iter().zip(theirs).find(|&(&own, _)| own == number)?;
        Some(format!("{list}.{number}.{field}"))
    }
}
