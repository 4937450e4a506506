//! The live board in a terminal.

use std::io::IsTerminal;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use console::{Term, style, truncate_str};
use ostler_core::attention::Watch;
use ostler_core::text::{plain, visible};
use ostler_engine::attention::{InboxItem, items_of};
use ostler_engine::{Problem, Result};
use rustix::termios::{LocalModes, OptionalActions, Termios, tcgetattr, tcsetattr};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};

use crate::client::Client;
use crate::output::{Output, write_out};
use crate::render;

const SETTLE: Duration = Duration::from_millis(600);
const KEYS: &str = "↑↓ choose   a allow or approve   d deny   r reply   o open   x dismiss   q quit";

/// Holds the terminal, and gives it back as it was.
struct Screen(Termios);

impl Screen {
    fn take() -> Result<Self> {
        let before = tcgetattr(std::io::stdin()).map_err(Problem::internal)?;
        let mut keys = before.clone();
        keys.local_modes -= LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
        tcsetattr(std::io::stdin(), OptionalActions::Now, &keys).map_err(Problem::internal)?;
        write_out(b"\x1b[?1049h\x1b[?25l");
        Ok(Self(before))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = tcsetattr(std::io::stdin(), OptionalActions::Now, &self.0);
        write_out(b"\x1b[?25h\x1b[?1049l");
    }
}

#[derive(Default)]
struct Board {
    rows: Vec<Watch>,
    /// An id, so that a key never falls on a row that has just moved under the cursor.
    chosen: Option<String>,
    /// The id of a question, and what has been typed for it.
    reply: Option<(String, String)>,
    notice: String,
    /// When the request under the cursor was last replaced, other than by a key.
    replaced: Option<Instant>,
}

pub(super) async fn watch(client: &mut Client, output: Output) -> Result<()> {
    if output.json || !std::io::stdin().is_terminal() || !std::io::stdout().is_terminal() {
        let rows: Vec<Watch> = client.operate("read_board", json!({"limit": 500})).await?;
        output.print(&rows, |rows| rows.iter().map(|row| render::board_row(row) + "\n").collect());
        return Ok(());
    }
    let (_screen, mut board, mut seen, mut terminate) =
        (Screen::take()?, Board::default(), u64::MAX, signal(SignalKind::terminate())?);
    let (mut stdin, mut typed) = (tokio::io::stdin(), [0; 4096]);
    loop {
        let route = format!("/v1/board/{seen}");
        tokio::select! {
            latest = client.get(&route) => {
                let shown = board.item().map(|item| item.id);
                (seen, board.rows) = latest?;
                if shown.is_some() && shown != board.item().map(|item| item.id) {
                    board.replaced = Some(Instant::now());
                }
            }
            read = stdin.read(&mut typed) => if !board.press(client, &String::from_utf8_lossy(&typed[..read?])).await { return Ok(()) },
            _ = terminate.recv() => return Ok(()),
        }
        board.chosen = board.row().or(board.rows.first()).map(|row| row.id.clone());
        write_out(board.draw().as_bytes());
    }
}

impl Board {
    fn place(&self) -> Option<usize> {
        self.rows.iter().position(|row| Some(&row.id) == self.chosen.as_ref())
    }

    fn row(&self) -> Option<&Watch> {
        self.rows.get(self.place()?)
    }

    fn item(&self) -> Option<InboxItem> {
        items_of(self.row()?).into_iter().next()
    }

    /// False to quit.
    async fn press(&mut self, client: &mut Client, keys: &str) -> bool {
        let (place, id) = (self.place().unwrap_or(0), self.item().map(|item| item.id));
        let is_question = self.item().is_some_and(|item| item.kind == "question");
        let mut call = None;
        self.notice.clear();
        match (keys, &mut self.reply) {
            ("" | "\x03", _) | ("q", None) => return false,
            ("\x1b", _) => self.reply = None,
            ("\x7f", Some((_, text))) => drop(text.pop()),
            (_, Some((id, text))) => {
                *text += &plain(keys);
                if keys.ends_with('\n') {
                    (call, self.reply) = (Some(("answer", json!({"id": id, "answer": text.trim()}))), None);
                }
            }
            ("j" | "\x1b[B", _) => self.chosen = self.rows.get(place + 1).or(self.row()).map(|row| row.id.clone()),
            ("k" | "\x1b[A", _) => self.chosen = self.rows.get(place.saturating_sub(1)).map(|row| row.id.clone()),
            ("a" | "d", _) if self.replaced.is_some_and(|at| at.elapsed() < SETTLE) => {
                self.notice = "The request has just changed. Look again.".into()
            }
            ("r" | "a" | "d", _) if is_question => self.reply = id.map(|id| (id, String::new())),
            ("a" | "d", _) => {
                call = id.map(|id| ("answer", json!({"id": id, "answer": if keys == "a" { "allow" } else { "deny" }})))
            }
            ("x", _) => call = self.chosen.as_ref().map(|id| ("dismiss", json!({"id": id}))),
            ("o" | "\n", _) => self.notice = self.open().err().map(|problem| problem.message).unwrap_or_default(),
            _ => {}
        }
        if let Some((operation, input)) = call {
            self.notice = client
                .operate::<Value>(operation, input)
                .await
                .map_or_else(|problem| problem.in_full(), |_| "Done.".into());
        }
        true
    }

    /// Shows a run, its open request and its change in the pager.
    fn open(&self) -> Result<()> {
        let (Some(row), program) = (self.row(), std::env::current_exe()?) else { return Ok(()) };
        let script = if row.run.is_some() {
            r#""$0" show "$1"; "$0" diff "$1""#
        } else if ostler_core::group::is_group_id(&row.id) {
            r#""$0" show "$1""#
        } else {
            "true"
        };
        let shown =
            Command::new("sh").args(["-c", script]).arg(program).arg(&row.id).stdin(Stdio::null()).output()?.stdout;
        let file = tempfile::NamedTempFile::new()?;
        let words = self.item().map_or(row.reason.clone(), |item| item.prompt);
        std::fs::write(
            &file,
            visible(&format!("{} in {}\n{words}\n\n{}", row.agent, row.folder, String::from_utf8_lossy(&shown))),
        )?;
        Command::new("sh")
            .args(["-c", r#"LESS= ${PAGER:-$(command -v less || echo more)} "$0""#])
            .arg(file.path())
            .status()?;
        write_out(b"\x1b[?1049h\x1b[?25l");
        Ok(())
    }

    fn draw(&self) -> String {
        let (height, width) = Term::stdout().size();
        let (height, width, place) =
            (usize::from(height).max(8), usize::from(width).max(20), self.place().unwrap_or(0));
        let prompt = self.item().map(|item| visible(&item.prompt).replace('\t', " ")).unwrap_or_default();
        let wrap =
            |line: &str| line.chars().collect::<Vec<_>>().chunks(width).map(String::from_iter).collect::<Vec<_>>();
        let mut detail: Vec<_> = prompt.lines().flat_map(wrap).collect();
        if detail.len() > height / 2 {
            detail.truncate(height / 2 - 1);
            detail.push(style("… there is more, which `o` opens.").yellow().to_string());
        }
        let room = height - detail.len() - 3;
        let rows = self.rows.iter().enumerate().skip((place + 1).saturating_sub(room)).take(room);
        let mut lines: Vec<_> = rows
            .map(|(at, row)| format!("{} {}", if at == place { ">" } else { " " }, render::board_row(row)))
            .collect();
        lines.extend(
            self.rows
                .is_empty()
                .then(|| "No agent is at work yet. `ostler run` and `ostler connect` bring them here.".into()),
        );
        lines.resize(room + 1, String::new());
        lines.extend(detail);
        lines.push(
            self.reply
                .as_ref()
                .map_or(plain(&self.notice).replace('\n', " "), |(_, text)| format!("Your answer: {text}_")),
        );
        lines.push(style(KEYS).dim().to_string());
        format!(
            "\x1b[H{}",
            lines.iter().map(|line| format!("\x1b[2K{}", truncate_str(line, width, ""))).collect::<Vec<_>>().join("\n")
        )
    }
}
