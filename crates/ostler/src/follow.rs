//! Follows a run until it settles: progress on standard error, and on a terminal, questions in place.

use std::io::IsTerminal;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use ostler_core::run::Decision;
use ostler_core::supervisor::Command;
use ostler_core::text;
use ostler_engine::{CommandRequest, Cursor, LogPage, Problem, Result, RunView};

use crate::client::{Client, request_id};
use crate::output::progress;
use crate::render;

/// What a follower does on a terminal. Elsewhere it does neither.
#[derive(Debug, Clone, Copy, Default)]
pub struct Attention {
    pub asks: bool,
    /// Whoever presses Ctrl-C on their own run expects the spending to stop.
    pub halts_on_interrupt: bool,
}

pub async fn page(client: &mut Client, id: &str, cursor: Cursor, sessions: bool, wait: bool) -> Result<LogPage> {
    let Cursor { operation, entry } = cursor;
    client.get(&format!("/v1/runs/{id}/log?operation={operation}&entry={entry}&sessions={sessions}&wait={wait}")).await
}

pub async fn end_of_log(client: &mut Client, id: &str) -> Result<Cursor> {
    let mut cursor = Cursor::default();
    loop {
        let page = page(client, id, cursor, false, false).await?;
        if page.entries.is_empty() {
            return Ok(cursor);
        }
        cursor = page.cursor;
    }
}

pub fn request(client: &Client, command: Command) -> CommandRequest {
    let (agent, edited_tests) = Default::default();
    CommandRequest { id: request_id(), caller: client.caller.clone(), command, agent, edited_tests }
}

pub async fn send(client: &mut Client, id: &str, request: CommandRequest) -> Result<RunView> {
    client.post_until_answered(&format!("/v1/runs/{id}/commands"), &request).await
}

/// Hidden where standard error is no terminal.
pub fn spinner() -> ProgressBar {
    if !console::user_attended_stderr() {
        return ProgressBar::hidden();
    }
    let style =
        ProgressStyle::with_template("{spinner:.cyan} {wide_msg}").unwrap_or_else(|_| ProgressStyle::default_spinner());
    let spinner = ProgressBar::new_spinner().with_style(style);
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

pub async fn follow(client: &mut Client, id: &str, mut cursor: Cursor, attention: Attention) -> Result<RunView> {
    let is_attended = std::io::stdin().is_terminal() && console::user_attended_stderr();
    let mut halts = is_attended && attention.halts_on_interrupt;
    let mut asks = is_attended && attention.asks;
    loop {
        let spinner = spinner();
        let settled = tokio::select! {
            run = show_progress(client, id, &mut cursor, &spinner) => Some(run),
            _ = tokio::signal::ctrl_c() => None,
        };
        spinner.finish_and_clear();
        let answer = match settled.transpose()? {
            None if std::mem::take(&mut halts) => {
                asks = false;
                Command::Halt
            }
            None => {
                progress(&format!("Run {id} goes on. `ostler wait {id}` follows it, and `ostler halt {id}` stops it."));
                std::process::exit(130);
            }
            Some(run) if !asks => return Ok(run),
            Some(run) => match ask(client, &run).await? {
                Some(answer) => answer,
                None => return Ok(run),
            },
        };
        // Someone else may have answered meanwhile. The run is followed either way.
        if let Err(problem) = send(client, id, request(client, answer)).await {
            progress(&text::plain(&problem.in_full()));
        }
    }
}

/// Goes on to each run that the work is sent back to.
pub async fn follow_proposal(client: &mut Client, id: &str, cursor: Cursor, attention: Attention) -> Result<RunView> {
    let mut run = follow(client, id, cursor, attention).await?;
    while let Some(later) = run.followed_by.clone() {
        let why = run.unmet.first().map(|unmet| format!(": {}", unmet.problem)).unwrap_or_default();
        progress(&text::plain(&format!("Run {} went back to the agent as run {later}{why}", run.id)));
        run = follow(client, &later, Cursor::default(), attention).await?;
    }
    Ok(run)
}

async fn show_progress(client: &mut Client, id: &str, cursor: &mut Cursor, spinner: &ProgressBar) -> Result<RunView> {
    let mut step = None;
    loop {
        let page = page(client, id, *cursor, false, true).await?;
        *cursor = page.cursor;
        for line in page.entries.iter().filter_map(|entry| render::milestone(entry, &page.run, spinner.is_hidden())) {
            spinner.suspend(|| progress(&line));
        }
        if spinner.is_hidden() && page.run.sessions.is_empty() && page.run.step != step {
            step = page.run.step.clone().inspect(|step| progress(&format!("{}…", text::plain(step))));
        }
        spinner.set_message(render::status_line(&page.run));
        if page.run.settled && page.entries.is_empty() {
            return Ok(page.run);
        }
    }
}

/// `None` leaves the question for later.
async fn ask(client: &mut Client, run: &RunView) -> Result<Option<Command>> {
    let Some(question) = run.decision.as_ref().filter(|question| question.kind != Decision::Start) else {
        return Ok(None);
    };
    let stat = client.get_bytes(&format!("/v1/runs/{}/diff?stat=true", run.id)).await?;
    let report = render::run(&RunView { next: Vec::new(), ..run.clone() });
    let plan = run.governed.as_ref().filter(|_| question.kind == Decision::Plan);
    plan.into_iter().for_each(|governed| progress(&render::plan(governed)));
    progress(&format!("\n{}\n{report}", text::plain(&String::from_utf8_lossy(&stat))));
    loop {
        match read_line("[y]es, [n]o, see the [d]iff, or Enter to decide later: ").await?.to_lowercase().as_str() {
            "y" | "yes" if let Some(digest) = plan.and_then(|governed| governed.digest.clone()) => {
                return Ok(Some(Command::Authorise { digest, by: String::new() }));
            }
            "y" | "yes" => {
                return Ok(Some(if question.kind == Decision::Ship { Command::Ship } else { Command::Approve }));
            }
            "n" | "no" => {
                let otherwise =
                    if matches!(question.kind, Decision::Tests | Decision::Plan) { "none" } else { "end the run" };
                let note = read_line(&format!("What should the agent put right? (Enter: {otherwise}) ")).await?;
                return Ok(Some(Command::Reject { note: Some(note).filter(|note| !note.is_empty()) }));
            }
            "d" | "diff" => progress(&render::patch(&String::from_utf8_lossy(
                &client.get_bytes(&format!("/v1/runs/{}/diff", run.id)).await?,
            ))),
            "" => return Ok(None),
            _ => {}
        }
    }
}

pub async fn read_line(prompt: &str) -> Result<String> {
    eprint!("{prompt}");
    let reading = tokio::task::spawn_blocking(|| std::io::stdin().lines().next().transpose());
    tokio::select! {
        line = reading => Ok(line.map_err(Problem::internal)??.unwrap_or_default().trim().into()),
        _ = tokio::signal::ctrl_c() => {
            progress("\nThe question stays open. `ostler show` has it.");
            std::process::exit(130)
        }
    }
}
