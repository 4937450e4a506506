//! The inbox, the board, and what connecting an agent did.

use console::style;
use ostler_core::attention::{Level, State, Watch};
use ostler_core::text::{self, first_line, plain, visible};
use ostler_core::{Millis, name_of};
use ostler_engine::attention::InboxItem;

use crate::connect::Connection;

fn age(since: Millis) -> String {
    text::duration((jiff::Timestamp::now().as_millisecond() as u64).saturating_sub(since) / 1000 * 1000)
}

pub fn inbox(items: &[InboxItem]) -> String {
    let entry = |item: &InboxItem| {
        let (id, kind) = (plain(&item.id), style(item.kind.replace('_', " ")).bold());
        let run = item.run.as_deref().unwrap_or_default();
        let next = match &*item.kind {
            "question" => format!("ostler answer {id} YOUR ANSWER"),
            "permission" => format!("ostler answer {id} allow|deny"),
            "terminal" => "Answer it in the agent's own terminal.".into(),
            "plan" => format!("ostler plan {run}, then ostler approve {run} --plan DIGEST"),
            _ if let Some(group) = &item.group => format!("ostler show {group}"),
            _ if item.answerable => format!("ostler diff {run}, then ostler answer {id} allow|deny"),
            _ if !item.can_dismiss => format!("ostler show {id}"),
            _ if item.run.is_some() => format!("ostler show {id}, or ostler dismiss {id}"),
            _ => format!("ostler dismiss {id}"),
        };
        let kind = if item.level == Level::Error { kind.red() } else { kind.yellow() };
        let (who, prompt) =
            (plain(&format!("{}, {} ago: {}", item.agent, age(item.since), item.title)), visible(&item.prompt));
        format!("{id}  {kind}  {who}\n  | {}\n  {}\n\n", prompt.trim_end().replace('\n', "\n  | "), style(next).dim())
    };
    if items.is_empty() { "Nothing needs you.".into() } else { items.iter().map(entry).collect() }
}

pub fn board_row(row: &Watch) -> String {
    let state = style(format!("{:<8}", name_of(row.state)));
    let state = match row.state {
        State::Working => state.cyan(),
        State::Blocked => state.yellow().bold(),
        State::Failed => state.red().bold(),
        State::Done => state.green(),
        State::Idle | State::Exited => state.dim(),
    };
    let short = |words: &str, chars_max| first_line(&plain(words), chars_max).unwrap_or_default();
    let (level, reason) = row
        .attention
        .as_ref()
        .map_or((String::new(), &row.reason), |attention| (name_of(attention.level) + ": ", &attention.reason));
    format!(
        "{state} {:<17} {:>7}  {:<30}  {level}{}",
        short(&row.id, 17),
        age(row.since),
        short(&row.title, 30),
        short(reason, 200)
    )
}

pub fn connection(connection: &Connection) -> String {
    let (agent, files) =
        (&connection.agent, connection.files.iter().map(|file| format!("  {}\n", file.display())).collect::<String>());
    let summary = match connection.connected {
        true => format!("Connected {agent}, and a test event came back. These files hold Ostler's entries:"),
        false if files.is_empty() => format!("{agent} was not connected."),
        false => format!("Disconnected {agent}. Ostler's entries are gone from:"),
    };
    plain(&format!("{summary}\n{files}{}", connection.notes.join("\n")))
}
