//! The cockpit's page about a bake-off or a swarm.

use askama::Template;
use axum::extract::Path;
use axum::response::Response;
use axum::routing::get;
use axum::{Extension, Router};
use ostler_core::group::Progress;
use ostler_core::lifecycle::Phase;
use ostler_core::money::MicroUsd;
use ostler_core::text::first_line;
use ostler_engine::{GroupView, LaneView};

use super::Visitor;
use super::pages::Frame;

/// A lane's box, and the room from one box to the next, in pixels.
const BOX: (usize, usize) = (148, 50);
const PITCH: (usize, usize) = (160, 92);

pub(super) fn routes() -> Router {
    Router::new().route("/{token}/groups/{id}", get(page))
}

#[derive(Template)]
#[template(path = "group.html")]
struct GroupPage {
    frame: Frame,
    group: GroupView,
    graph: Graph,
}

/// Each lane lies one row below the lowest that it needs.
#[derive(Default)]
struct Graph {
    size: (usize, usize),
    corners: Vec<(usize, usize)>,
    edges: Vec<String>,
}

impl Graph {
    fn of(lanes: &[LaneView]) -> Self {
        let (mut graph, mut rows, mut filled) = (Self::default(), Vec::<usize>::new(), vec![0; lanes.len()]);
        for lane in lanes {
            let needed = Vec::from_iter(
                lane.after.iter().filter_map(|id| lanes[..rows.len()].iter().position(|other| other.id == *id)),
            );
            let row = needed.iter().map(|needed| rows[*needed] + 1).max().unwrap_or(0);
            let column =
                needed.iter().map(|needed| graph.corners[*needed].0 / PITCH.0).max().unwrap_or(0).max(filled[row]);
            let (x, y) = (column * PITCH.0 + 2, row * PITCH.1 + 2);
            for (from_x, from_y) in needed.iter().map(|needed| graph.corners[*needed]) {
                let (from_x, from_y, to_x) = (from_x + BOX.0 / 2, from_y + BOX.1, x + BOX.0 / 2);
                graph.edges.push(format!(
                    "M{from_x} {from_y}C{from_x} {} {to_x} {} {to_x} {}",
                    from_y + 30,
                    y - 30,
                    y - 3
                ));
            }
            graph.size = (graph.size.0.max(x + BOX.0 + 2), graph.size.1.max(y + BOX.1 + 2));
            graph.corners.push((x, y));
            rows.push(row);
            filled[row] = column + 1;
        }
        graph
    }
}

impl GroupPage {
    fn tone(&self, state: &str) -> &'static str {
        match state {
            "done" | "verified" => "done",
            "working" => "working",
            "failed" | "not_landed" | "not landed" | "rejected" | "tampered" => "failed",
            "waiting" | "skipped" | "abandoned" => "idle",
            _ => "blocked",
        }
    }

    fn state(&self) -> String {
        match self.group.state {
            Progress::AwaitingApproval | Progress::AwaitingPick => "blocked".into(),
            state => self.frame.name(state),
        }
    }

    fn clipped(&self, name: &str) -> String {
        first_line(name, 12).map(|start| if start == name { start } else { start + "…" }).unwrap_or_default()
    }
}

async fn page(Extension(visitor): Extension<Visitor>, Path((_, id)): Path<(String, String)>) -> Response {
    let make = async |frame| {
        visitor.engine.show_group(&id).await.map(|group| GroupPage { frame, graph: Graph::of(&group.lanes), group })
    };
    visitor.page("group", make).await
}
