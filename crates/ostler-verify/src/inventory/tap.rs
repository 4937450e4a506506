//! The Test Anything Protocol, on standard output.

use super::{Inventory, Status};
use crate::pattern;

#[derive(Default)]
pub(super) struct Parser {
    inventory: Inventory,
    planned: Option<usize>,
    top_level: usize,
}

impl Parser {
    pub fn read(&mut self, line: &str) {
        if let Some(found) = pattern!(r"^1\.\.(\d+)\s*(#.*)?$").captures(line) {
            *self.planned.get_or_insert(0) += found[1].parse::<u32>().unwrap_or(0) as usize;
        } else if let Some(found) =
            pattern!(r"^( *)(not )?ok(?: +(\d+))?(?: +-)?(?: +(.*?))??(?: +# *(?i:(skip|todo)).*| # time=.*)?$")
                .captures(line)
        {
            self.top_level += usize::from(found[1].is_empty());
            let status = match found.get(5).map(|directive| directive.as_str().to_lowercase()).as_deref() {
                Some("skip") => Status::Skipped,
                Some(_) => Status::ExpectedFailure,
                None if found.get(2).is_some() => Status::Failed,
                None => Status::Passed,
            };
            self.inventory.add(found.get(4).or(found.get(3)).map_or("unnamed", |name| name.as_str()), status);
        }
    }

    /// Output with no plan line is not taken for TAP, and `otherwise` stands.
    pub fn finish(mut self, otherwise: Inventory) -> Inventory {
        let Some(planned) = self.planned else { return otherwise };
        if self.top_level < planned {
            self.inventory.anomalies.insert("the tests stopped short of their plan".into());
        }
        self.inventory.anomalies.extend(otherwise.anomalies);
        Inventory { has_runner: true, ..self.inventory }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inventory::statuses;

    fn read(output: &str) -> Inventory {
        let mut parser = Parser::default();
        output.lines().for_each(|line| parser.read(line));
        parser.finish(Inventory::default())
    }

    #[test]
    fn directives_and_plans_are_read() {
        let inventory = read("1..5\nok 1 - a\nnot ok 2 b\nok 3 - c # SKIP slow\nnot ok 4 - d # todo");
        let expected =
            [("a", Status::Passed), ("b", Status::Failed), ("c", Status::Skipped), ("d", Status::ExpectedFailure)];
        assert_eq!((statuses(&inventory), inventory.anomalies.len()), (expected.to_vec(), 1));
        assert!(!read("ok then").has_runner);
    }
}
