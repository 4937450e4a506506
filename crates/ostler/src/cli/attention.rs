//! The commands for seeing agents, and answering them.

use clap::builder::PossibleValuesParser;
use clap::{Args, Subcommand};

#[derive(Subcommand)]
pub enum Attending {
    /// List what needs you, the most pressing first
    Inbox,
    /// Answer an item of the inbox
    Answer {
        /// The item's id, or the start of it
        id: String,
        /// allow or deny; for a question, your answer
        #[arg(required = true, trailing_var_arg = true)]
        answer: Vec<String>,
    },
    /// Take a failure that you have read out of the inbox
    Dismiss { id: String },
    /// Show a live board of every run and connected agent
    Watch,
    /// Open the cockpit in a browser, and serve the HTTP API
    Ui {
        /// The port on 127.0.0.1 [default: any that is free]
        #[arg(long)]
        port: Option<u16>,
        /// Only print the address
        #[arg(long)]
        no_open: bool,
    },
    /// Have an agent that you start yourself in this repository report to Ostler
    Connect(Connectable),
    /// Undo `connect`
    Disconnect(Connectable),
    /// For the agent of a run: ask a person, and print the answer
    Ask {
        /// Ask for allow or deny, and exit with 0 only for allow
        #[arg(long)]
        permission: bool,
        question: String,
    },
    /// For an agent's hooks: take one event on standard input
    Hook {
        agent: String,
        /// What git passes to its hook
        #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// For an agent: be an MCP server, on standard input and output
    Mcp {
        /// The agent's name in the record
        #[arg(long, value_name = "NAME", default_value = "mcp")]
        agent: String,
    },
    /// Print the HTTP API's OpenAPI description
    Openapi {
        /// That of the team server
        #[arg(long)]
        server: bool,
    },
}

#[derive(Args)]
pub struct Connectable {
    #[arg(value_parser = PossibleValuesParser::new(["claude", "codex", "opencode", "gemini"]))]
    pub agent: String,
}
