//! Which agent a run uses, and whether it can start.

use ostler_agents::{AGENTS, Agent};
use ostler_gateway::Upstream;
use ostler_sandbox::Sandbox;
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::{Problem, Result};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct AgentChoice {
    pub name: String,
    pub model: Option<String>,
    pub kind: AgentKind,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum AgentKind {
    BuiltIn,
    /// A script for `sh -c`.
    Command(String),
}

/// What the machine offers.
pub(crate) struct Available<'a> {
    pub config: &'a Config,
    pub sandbox: &'a Sandbox,
    pub upstreams: &'a [Upstream],
}

impl AgentChoice {
    pub fn command(script: String, model: Option<String>) -> Self {
        Self { name: "command".into(), model, kind: AgentKind::Command(script) }
    }

    pub fn built_in(&self) -> Option<&'static dyn Agent> {
        ostler_agents::find(&self.name).filter(|_| self.kind == AgentKind::BuiltIn)
    }
}

impl Available<'_> {
    /// The agent called `name`, or else the configured one, or else the first that is installed and has a key.
    pub fn choose(&self, name: Option<&str>, model: Option<String>) -> Result<AgentChoice> {
        let name = match name.or(self.config.agent.as_deref()) {
            Some(name) => name,
            None => self.first_found()?.name(),
        };
        let configured = self.config.agents.get(name).cloned().unwrap_or_default();
        let kind = match (configured.command, ostler_agents::find(name)) {
            (Some(script), _) => AgentKind::Command(script),
            (None, Some(agent)) => self.can_start(agent).map(|()| AgentKind::BuiltIn)?,
            (None, None) => {
                let known: Vec<&str> = AGENTS
                    .iter()
                    .map(|agent| agent.name())
                    .chain(self.config.agents.keys().map(String::as_str))
                    .collect();
                return Err(Problem::usage(format!("there is no agent called `{name}`"))
                    .hint(format!("The agents are {}.", known.join(", "))));
            }
        };
        Ok(AgentChoice { name: name.into(), model: model.or(configured.model), kind })
    }

    fn first_found(&self) -> Result<&'static dyn Agent> {
        let installed = || AGENTS.into_iter().filter(|agent| self.sandbox.which(agent.name()).is_some());
        installed().find(|agent| self.can_start(*agent).is_ok()).or_else(|| installed().next()).ok_or_else(|| {
            let ways: Vec<String> =
                AGENTS.iter().take(2).map(|agent| format!("`{}`", agent.install_command())).collect();
            Problem::usage("no coding agent was found on PATH")
                .hint(format!("Install one with {}, or name any program with `--agent-cmd`.", ways.join(" or ")))
        })
    }

    pub fn can_start(&self, agent: &dyn Agent) -> Result<()> {
        let name = agent.name();
        if self.sandbox.which(name).is_none() {
            return Err(Problem::usage(format!("the agent `{name}` is not on PATH"))
                .hint(format!("Install it with `{}`.", agent.install_command())));
        }
        if self.upstreams.iter().any(|upstream| agent.providers().contains(&upstream.provider)) {
            return Ok(());
        }
        let variables: Vec<&str> = agent.providers().iter().map(|provider| provider.key_variable()).collect();
        let problem =
            Problem::usage(format!("the agent `{name}` needs an API key, and {} is not set", variables.join(" or ")));
        Err(problem.hint(format!("Run `export {}=...`. The key stays outside the sandbox.", variables[0])))
    }
}
