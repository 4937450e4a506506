//! Help, completions, the manual page and the command reference, all from the command table.

use clap::{Command, CommandFactory};
use ostler_engine::Result;

use crate::cli::Cli;
use crate::output::{Exit, write_out};

const MOST_NEEDED: [&str; 5] = ["run", "show", "diff", "land", "undo"];

pub fn table() -> Command {
    let table = Cli::command();
    let line = |name| Some(format!("  {name:12}{}\n", table.find_subcommand(name)?.get_about()?));
    let first = String::from_iter(MOST_NEEDED.into_iter().filter_map(line));
    table
        .before_help(format!("Most people need:\n{}", first.trim_end()))
        .help_template("{about}\n\n{before-help}{usage-heading} {usage}\n\n{all-args}{after-help}")
}

pub fn completions(shell: clap_complete::Shell) -> Result<Exit> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "ostler", &mut script);
    write_out(&script);
    Ok(Exit::Done)
}

/// Each command that does something, under its full name.
fn leaves(command: &Command) -> Vec<Command> {
    let shown = command.get_subcommands().filter(|command| !command.is_hide_set() && command.get_name() != "help");
    if command.has_subcommands() { shown.flat_map(leaves).collect() } else { vec![command.clone()] }
}

pub fn print(as_markdown: bool) -> Result<Exit> {
    let (mut table, mut text) =
        (Cli::command().disable_help_flag(true).mut_arg("json", |json| json.hide(true)), Vec::new());
    table.build();
    match as_markdown {
        true => text.extend(
            b"# Commands\n\n`ostler manual --markdown` writes this page. Every command takes `--json` and `--help`.\n",
        ),
        false => {
            let page = clap_mangen::Man::new(table.clone());
            page.render_title(&mut text)
                .and(page.render_name_section(&mut text))
                .and(page.render_synopsis_section(&mut text))?;
            text.extend(b".SH COMMANDS\nEvery command takes \\-\\-json and \\-\\-help.\n");
        }
    }
    for mut command in leaves(&table) {
        let (name, help) = (command.get_bin_name().unwrap_or_default().to_owned(), command.render_help().to_string());
        let help = String::from_iter(help.trim_end().lines().map(|line| format!("{}\n", line.trim_end())));
        text.extend(
            match as_markdown {
                true => format!("\n## {name}\n\n```text\n{help}```\n"),
                false => format!(".SS {name}\n.nf\n{}.fi\n", help.replace('\\', "\\e").replace('-', "\\-")),
            }
            .bytes(),
        );
    }
    write_out(&text);
    Ok(Exit::Done)
}

#[cfg(test)]
mod tests {
    use clap::error::ErrorKind;

    #[test]
    fn every_command_and_option_that_the_docs_show_exists() {
        let top = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
        let pages = std::fs::read_dir(top.join("docs"))
            .unwrap()
            .flatten()
            .map(|page| page.path())
            .chain([top.join("README.md")]);
        let text = String::from_iter(pages.filter_map(|page| std::fs::read_to_string(page).ok())).replace("\\\n", " ");
        let scripts = text.split("```sh\n").skip(1).filter_map(|block| block.split("```").next());
        let lines = Vec::from_iter(scripts.flat_map(str::lines).filter(|line| line.starts_with("ostler ")));
        assert!(lines.len() > 30);
        for line in lines {
            let words = shell_words::split(line)
                .unwrap()
                .into_iter()
                .take_while(|word| !word.starts_with(['|', '>', '<', '&']));
            // A placeholder may stand where a number belongs.
            let fault = super::table()
                .try_get_matches_from(words)
                .err()
                .filter(|error| error.kind() != ErrorKind::ValueValidation);
            assert!(fault.is_none(), "{line}\n{}", fault.unwrap());
        }
    }
}
