//! The answers of `land` and `undo`.

use console::style;
use ostler_core::run::Unmet;
use ostler_core::text::{plain, short_sha};
use ostler_engine::{DryRun, RunView, Undone};

use super::row;

pub fn landing(run: &RunView) -> String {
    let Some(commit) = &run.landed else {
        let later = run.followed_by.as_ref().map(|later| format!("The agent is at work on it, as run {later}."));
        return refusal("Not landed", &run.unmet) + &later.unwrap_or_default();
    };
    let pull =
        if run.pull_request.is_some() { " It was merged on the forge, and `git pull` brings it here." } else { "" };
    format!(
        "{} {} on {} as {}.{pull}",
        style("Landed").green().bold(),
        run.id,
        plain(&run.base_branch),
        short_sha(commit)
    )
}

pub fn dry_run(answer: &DryRun) -> String {
    match &answer.landed {
        Some(commit) => format!("{} has landed already, as {}.", answer.id, short_sha(commit)),
        None if answer.would_land => {
            format!("{} {}. Nothing was changed.", answer.id, style("would land").green().bold())
        }
        None => refusal("It cannot land", &answer.unmet),
    }
}

fn refusal(heading: &str, unmet: &[Unmet]) -> String {
    format!("{}\n{}", style(heading).red().bold(), unmet.iter().map(explain).collect::<String>())
}

pub(super) fn explain(unmet: &Unmet) -> String {
    let command = unmet.command.as_ref().map(|command| format!("\n$ {command}")).unwrap_or_default();
    row("unmet", &format!("{}: {}\n{}{command}", unmet.requirement, unmet.problem, unmet.remedy))
}

pub fn undone(undone: &Undone) -> String {
    let Some(revert) = &undone.revert else {
        return format!(
            "{} The branch is wound back to before run {1}. `ostler land {1}` lands it again.",
            style("Undone.").green().bold(),
            undone.run
        );
    };
    let why = plain(undone.reason.as_deref().unwrap_or_default());
    let standing = match undone.undone {
        true => format!("{} The revert has landed.", style("Undone.").green().bold()),
        false => format!(
            "{} until the revert lands: `ostler land {}`.",
            style("Nothing is undone").yellow().bold(),
            revert.id
        ),
    };
    format!(
        "The branch cannot be wound back, because {why}. So a revert is proposed.\n{}{standing}",
        super::run(revert)
    )
}
