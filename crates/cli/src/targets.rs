//! `zellige targets`

use anyhow::Result;
use zellige::Target;

use crate::names::unknown;
use crate::report::{count, table};

#[derive(clap::Args)]
pub struct Targets {
    /// Print this preset as TOML, which --target reads
    name: Option<String>,
}

impl Targets {
    pub fn run(self) -> Result<String> {
        if let Some(name) = self.name {
            return Ok(Target::preset(&name)
                .ok_or_else(|| unknown("target", &name, Target::PRESETS))?
                .to_toml()?);
        }
        let row = |target: Target| {
            let exchange = if target.is_indexed() {
                "static and indexed (a what-if machine)"
            } else {
                "static"
            };
            [
                target.name,
                exchange.into(),
                count(target.tiles),
                count(target.tile_bytes),
                format!("{:.2}", target.clock_ghz),
            ]
        };
        let mut rows = vec![["target", "exchange", "tiles", "bytes a tile", "GHz"].map(String::from)];
        rows.extend(Target::PRESETS.into_iter().filter_map(Target::preset).map(row));
        Ok(table(&rows, 2)
            + "\nThe first is the default. `zellige targets mk2 > mine.toml` starts a target of your own.")
    }
}
