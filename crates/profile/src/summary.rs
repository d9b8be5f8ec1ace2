//! The summary as text, and the sentences that it shares with the page.

use std::fmt;

use crate::Profile;
use crate::leaders::{Leader, Leaders};
use crate::units::{area, bytes, count, counted, duration, energy, exact_bytes, percent};

impl Profile {
    /// Such as `bow, 2 chips × 4 replicas`.
    pub(crate) fn machine_name(&self) -> String {
        let name = &self.target.name;
        let chips = counted(self.system.chips as u64, "chip");
        match (self.system.chips, self.system.replicas) {
            (1, 1) => name.clone(),
            (_, 1) => format!("{name}, {chips}"),
            (_, replicas) => format!("{name}, {chips} × {}", counted(replicas as u64, "replica")),
        }
    }

    /// One tile against a tile's memory.
    pub(crate) fn tile_memory(&self) -> String {
        let needed = exact_bytes(self.memory.peak_tile_bytes);
        let capacity = exact_bytes(self.target.tile_bytes);
        match self.target.tile_bytes.checked_sub(self.memory.peak_tile_bytes) {
            Some(spare) => format!(
                "The fullest tile needs {needed} of its {capacity}, with {} to spare.",
                count(spare as u64)
            ),
            None => format!("The fullest tile needs {needed}, and a tile has {capacity}."),
        }
    }

    /// All tiles against the memory of all.
    pub(crate) fn total_memory(&self) -> String {
        let needed = self
            .tiles
            .iter()
            .map(|tile| tile.bytes() as u64)
            .fold(0, u64::saturating_add);
        let capacity = (self.target.tiles as u64).saturating_mul(self.target.tile_bytes as u64);
        let state = match self
            .tiles
            .iter()
            .filter(|tile| tile.bytes() > self.target.tile_bytes)
            .count()
        {
            0 => format!("{} in use", counted(self.memory.tiles_used as u64, "tile")),
            overfull => format!("{} over the limit", counted(overfull as u64, "tile")),
        };
        format!(
            "All tiles together need {} of their {}, with {state}.",
            percent(needed, capacity),
            bytes(capacity)
        )
    }

    /// What shares are taken of, if that is not the length of the run.
    pub(crate) fn shares(&self) -> Option<String> {
        let steps = self.step_cycles();
        let reason = if self.system.stages.is_empty() {
            ""
        } else {
            "The stages overlap. "
        };
        (self.cycles()? != steps).then(|| {
            format!(
                "{reason}Shares and the timeline are of all steps in turn, which take {} ({}).",
                duration(self.target.seconds(steps)),
                counted(steps, "cycle")
            )
        })
    }

    /// The heading of the measures that were taken to fit.
    pub(crate) fn fitting_heading(&self) -> &'static str {
        if self.fits() {
            "What fitting cost"
        } else {
            "What was tried, and was not enough"
        }
    }

    /// Energy and area, as far as the target prices them.
    pub(crate) fn physical(&self) -> Option<String> {
        let run = self.joules.map(|joules| format!("the run takes {}", energy(joules)));
        let silicon = self
            .square_millimetres
            .map(|own| format!("the silicon is {}", area(own)));
        let facts: Vec<String> = run.into_iter().chain(silicon).collect();
        (!facts.is_empty()).then(|| format!("At the target's prices, {}.", facts.join(" and ")))
    }

    /// What links cost, if the program ran on several chips.
    pub(crate) fn links(&self) -> Option<String> {
        let cycles = self.cycles()?;
        let system = &self.system;
        let within = (system.chips > 1 || system.link_cycles > 0).then(|| {
            let share = percent(system.link_cycles, self.step_cycles());
            format!(
                "Links take {}, {share} of all steps.",
                counted(system.link_cycles, "cycle")
            )
        });
        let between = (system.replica_cycles > 0).then(|| {
            let share = percent(system.replica_cycles, cycles);
            format!(
                "Combining the replicas takes {}, {share} of the run.",
                counted(system.replica_cycles, "cycle")
            )
        });
        within
            .into_iter()
            .chain(between)
            .reduce(|within, between| format!("{within} {between}"))
    }

    fn write_verdict(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}: ", self.title, self.machine_name())?;
        match self.missing_bytes() {
            0 => f.write_str("fits")?,
            missing => write!(f, "does not fit, by {}", exact_bytes(missing))?,
        }
        if let Some(cycles) = self.cycles() {
            write!(
                f,
                ", and takes {} ({})",
                duration(self.target.seconds(cycles)),
                counted(cycles, "cycle")
            )?;
        }
        writeln!(f, ".\n{} {}", self.tile_memory(), self.total_memory())
    }

    fn write_leaders(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let share = |total: &Leader| format!("{} {}", total.title, percent(total.cost.cycles(), self.step_cycles()));
        for Leaders { grouping, totals } in self.leaders() {
            let shares: Vec<_> = totals.iter().map(share).collect();
            writeln!(f, "Cycles by {grouping}: {}.", shares.join(", "))?;
        }
        Ok(())
    }
}

/// The summary, as text.
impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_verdict(f)?;
        for answer in self.worded_answers() {
            writeln!(f, "{}: {}.", answer.plan, answer.verdict)?;
        }
        self.shares().iter().try_for_each(|shares| writeln!(f, "{shares}"))?;
        self.write_leaders(f)?;
        for finding in self.findings() {
            writeln!(f, "- {} {}", finding.fact, finding.detail)?;
        }
        for sentence in self.links().into_iter().chain(self.physical()) {
            writeln!(f, "{sentence}")?;
        }
        for stage in &self.system.stages {
            writeln!(
                f,
                "- Stage “{}” on chip {} is {}.",
                stage.name,
                stage.chip,
                stage.figures()
            )?;
        }
        if !self.fitting.is_empty() {
            writeln!(f, "{}:", self.fitting_heading())?;
        }
        for measure in &self.fitting {
            writeln!(f, "- {measure}")?;
        }
        if let Some(advice) = &self.advice {
            writeln!(f, "{advice}")?;
        }
        if let Some(advice) = self.poplibs_advice() {
            writeln!(f, "To fit under Graphcore's stack too: {advice}")?;
        }
        f.write_str(&self.target.caveat())
    }
}
