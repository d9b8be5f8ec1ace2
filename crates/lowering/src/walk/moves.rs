//! Activations that wait in streaming memory. Each returns to the tiles that it left, so its readers are planned as if
//! it had stayed.

use zellige_graph::NodeId;
use zellige_graph::fitting::Move;
use zellige_machine::{Route, Var};

use super::{Value, Walk};
use crate::formula::Operand;
use crate::ops::elementwise::stored;

impl Walk<'_, '_> {
    pub(super) fn moved(&mut self, way: Move, id: NodeId) -> Value {
        if let (Move::In, Some(Value::Away { was, copy })) = (way, self.values[id.index()].clone()) {
            return Value::Formula(self.fetched(was, copy).into());
        }
        let formula = self.formula(id);
        // What follows from positions alone has no memory to give up.
        if way == Move::In || formula.operands().next().is_none() {
            return Value::Formula(formula);
        }
        let was = stored(self.builder, formula);
        self.builder.spread(was.var, 1);
        let mapping = self.builder.mapping(was.var).cloned();
        let Some(mapping) = mapping.filter(|mapping| !mapping.is_streamed()) else {
            return Value::Formula(was.into());
        };
        let copy = (self.builder).streamed(&self.builder.name(), was.var.dtype(), was.var.elements());
        let mut step = self.builder.step_on("send to streaming memory", mapping.tiles());
        let [from, to] = [was.var, copy].map(|var| Route::regions(var, mapping.regions()));
        step.send(from, to);
        step.exchange();
        Value::Away { was, copy }
    }

    fn fetched(&mut self, was: Operand, copy: Var) -> Operand {
        let mapping = self.builder.mapping_here(was.var);
        let name = self.builder.name();
        let var = self.builder.program().mapped(&name, copy.dtype(), mapping.clone());
        let mut step = self.builder.step_on("fetch from streaming memory", mapping.tiles());
        let [from, to] = [copy, var].map(|var| Route::regions(var, mapping.regions()));
        step.fetch(from, to);
        step.exchange();
        Operand { var, ..was }
    }
}
