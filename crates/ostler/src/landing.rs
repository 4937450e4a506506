//! What the commands of landing ask of the daemon, and print.

use ostler_core::lifecycle::Phase;
use ostler_core::supervisor::Command;
use ostler_engine::{
    CheckRequest, Cursor, DryRun, ProposeRequest, Result, ReviseRequest, RunView, UndoRequest, Undone,
};
use serde_json::json;

use crate::cli::{Judging, Landing, Target};
use crate::client::request_id;
use crate::commands::Session;
use crate::follow::{self, Attention};
use crate::output::Exit;
use crate::render;

impl Session {
    pub async fn landing(&mut self, command: Landing) -> Result<Exit> {
        let caller = self.client.caller.clone();
        match command {
            Landing::Land { target, dry_run } => self.land(target, dry_run).await,
            Landing::Undo { revision, land, subject } => {
                self.undo(UndoRequest { caller, revision, land, subject }).await
            }
            Landing::Publish(target) => {
                let path = format!("/v1/runs/{}/publish", self.id(target).await?);
                let run: RunView = self.client.post_until_answered(&path, &caller).await?;
                self.report(&run);
                Ok(Exit::Done)
            }
            Landing::Revise { answer, note, caps } => {
                let path = format!("/v1/runs/{}/revise", self.id(answer.target).await?);
                let run = self.client.post(&path, &ReviseRequest { caller, note, caps: (&caps).into() }).await?;
                self.attend(run, Cursor::default(), answer.detach).await
            }
            Landing::Propose { revision, base, publishing, judging: Judging { check, holdout, scope, no_sandbox } } => {
                let change = CheckRequest { caller, revision, base, check, holdout, scope, no_sandbox };
                let request = ProposeRequest { id: request_id(), change, land: publishing.land, pr: publishing.pr() };
                let run = self.client.post_until_answered("/v1/proposals", &request).await?;
                self.attend(run, Cursor::default(), false).await
            }
        }
    }

    async fn land(&mut self, target: Target, dry_run: bool) -> Result<Exit> {
        let id = self.id(target).await?;
        let mut run: RunView = self.client.get(&format!("/v1/runs/{id}")).await?;
        if let Some(later) = &run.followed_by {
            run = self.client.get(&format!("/v1/runs/{later}")).await?;
        }
        if run.follows.is_some() && !run.settled && !dry_run {
            let cursor = follow::end_of_log(&mut self.client, &run.id).await?;
            run = follow::follow_proposal(&mut self.client, &run.id, cursor, Attention::default()).await?;
        }
        if dry_run || run.phase != Phase::Done {
            let answer: DryRun =
                self.client.post_until_answered(&format!("/v1/runs/{id}/dry-run"), &self.client.caller.clone()).await?;
            self.output.print(&answer, render::dry_run);
            return Ok(if answer.would_land && dry_run { Exit::Done } else { Exit::Failed });
        }
        let run = self.command_and_settle(&run.id, Command::Land).await?;
        self.output.print(
            &json!({"id": run.id, "landed": run.landed, "unmet": run.unmet, "followed_by": run.followed_by}),
            |_| render::landing(&run),
        );
        Ok((&run).into())
    }

    async fn undo(&mut self, request: UndoRequest) -> Result<Exit> {
        let mut undone: Undone = self.client.post("/v1/undo", &request).await?;
        if let Some(revert) = &mut undone.revert {
            let cursor = follow::end_of_log(&mut self.client, &revert.id).await?;
            let attention = Attention { asks: !self.output.json, halts_on_interrupt: false };
            *revert = follow::follow(&mut self.client, &revert.id, cursor, attention).await?;
            undone.undone = revert.landed.is_some();
        }
        self.output.print(&undone, render::undone);
        Ok(undone.revert.as_ref().map_or(Exit::Done, Exit::from))
    }
}
