//! What the commands of attention ask of the daemon, and print.

mod ask;
mod hook;
mod mcp;
mod watch;

use std::process::Stdio;

use ostler_core::text::plain;
use ostler_engine::Result;
use ostler_engine::attention::InboxItem;
use ostler_server::{Call, Entrance};
use serde_json::{Value, json};

use crate::cli::Attending;
use crate::commands::Session;
use crate::output::Exit;
use crate::places::Places;
use crate::{connect, render};

impl Session {
    pub async fn attending(&mut self, places: &Places, command: Attending) -> Result<Exit> {
        let (client, output) = (&mut self.client, self.output);
        match command {
            Attending::Inbox => {
                output.print(&client.operate::<Vec<_>>("read_inbox", json!({})).await?, |items| render::inbox(items))
            }
            Attending::Answer { id, answer } => {
                let item: InboxItem = client.operate("answer", json!({"id": id, "answer": answer.join(" ")})).await?;
                output.print(&json!({"id": item.id, "delivered": true}), |_| {
                    format!("Delivered to {}.", plain(&item.agent))
                });
            }
            Attending::Dismiss { id } => {
                client.operate::<Value>("dismiss", json!({"id": id})).await?;
                output.print(&json!({"id": id}), |_| "Dismissed.".into());
            }
            Attending::Watch => watch::watch(client, output).await?,
            Attending::Ui { port, no_open } => {
                let entrance: Entrance =
                    client.post("/v1/web", &Call { caller: client.caller.clone(), input: port }).await?;
                output.print(&entrance, |entrance| {
                    format!("{}\nWhoever has this address acts as you, until the daemon stops.", entrance.url)
                });
                if !no_open && !output.json {
                    open_in_browser(places, &entrance.url)?;
                }
            }
            Attending::Connect(which) => {
                output.print(&connect::connect(places, client, &which.agent).await?, render::connection)
            }
            Attending::Disconnect(which) => {
                output.print(&connect::disconnect(places, &client.caller, &which.agent).await?, render::connection)
            }
            Attending::Ask { permission, question } => return ask::ask(question, permission, output).await,
            // Any other status, or a word on standard output, would mean something to the agent.
            Attending::Hook { agent, arguments } => drop(hook::hook(client, &agent, &arguments).await),
            Attending::Mcp { agent } => mcp::serve(places.clone(), agent).await?,
            Attending::Openapi { server } => {
                let description = if server { ostler_server::team_openapi() } else { ostler_server::openapi() };
                output.print(&description, |description| format!("{description:#}"))
            }
        }
        Ok(Exit::Done)
    }
}

/// Through a private file, since other users can read a command's arguments.
fn open_in_browser(places: &Places, url: &str) -> Result<()> {
    let file = places.home.join("cockpit.html");
    std::fs::write(&file, format!("<!doctype html><meta http-equiv=\"refresh\" content=\"0;url={url}\">"))?;
    // With no desktop, the printed address is enough.
    let _ = std::process::Command::new("xdg-open")
        .arg(file)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn();
    Ok(())
}
