//! The commands of the team server: those that run it, and those that call it.

mod admin;
#[cfg_attr(not(feature = "temporal"), path = "alone.rs")]
mod cluster;
mod hosting;
mod init;
mod login;
mod repos;
mod server;
mod sessions;
mod tools;

pub use hosting::announce;
pub use init::init;
pub use login::{sign_in, sign_out};
use ostler_engine::Result;
use ostler_server::Serving;
pub use repos::evidence;
pub use server::Server;
pub use sessions::{forward, push_session};
pub use tools::{call_tool, tools};

use crate::cli::team::Team;
use crate::daemon::Hosting;
use crate::output::{Exit, Output};
use crate::places::Places;

pub async fn execute(places: &Places, command: Team, output: Output) -> Result<Exit> {
    match command {
        Team::Serve { listen, url, tls_cert, tls_key, store, temporal } => {
            let dispatch = match temporal {
                Some(address) => Some(cluster::dispatch(&address).await?),
                None => None,
            };
            hosting::serve(
                places,
                Hosting { serving: Serving { listen, url, tls: tls_cert.zip(tls_key) }, dispatch, output },
                store,
            )
            .await?
        }
        Team::Worker(options) => cluster::work(places, options, output).await?,
        Team::Store(crate::cli::team::Store::Move { url }) => hosting::move_store(places, &url, output).await?,
        Team::Backup { folder } => hosting::backup(places, &folder, output).await?,
        Team::Restore { folder, replace } => hosting::restore(places, &folder, replace, output).await?,
        Team::PreReceive => hosting::pre_receive(places).await?,
        Team::Credential { action } => login::credential(places, &action)?,
        Team::Token(command) => admin::token(Server::to_administer(places)?, command, output).await?,
        Team::Org(command) => admin::org(Server::to_administer(places)?, command, output).await?,
        Team::Repo { place, command } => repos::repo(Server::find(places)?, place, command, output).await?,
        Team::Pr { place, command } => repos::pull(Server::find(places)?, place, command, output).await?,
        Team::Report(report) => repos::report(Server::find(places)?, report, output).await?,
    }
    Ok(Exit::Done)
}

fn read_text(file: &std::path::Path) -> Result<String> {
    let text = std::fs::read_to_string(file)
        .map_err(|error| ostler_engine::Problem::usage(format!("{} cannot be read: {error}", file.display())))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}
