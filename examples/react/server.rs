//! Serves the React page, a guestbook behind a limit, and the status route that the page asks.
//!
//! `npm ci && npm run page` in this folder, then `cargo run -p examples --example react`.
//! It takes an address to listen on, and after that `--closed` for a limit of 0.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use axum::{Json, Router, extract::State, http::StatusCode, routing::get};
use serde::{Deserialize, Serialize};
use tidegate::{RateLimitLayer, Rule, Rules};
use tower_http::services::ServeDir;

const MOST_MESSAGES: usize = 100;
const LONGEST_TEXT: usize = 280;
const LONGEST_ID: usize = 64;

#[derive(Clone, Deserialize, Serialize)]
struct Message {
    /// Chosen by the page, so that a message that is sent again is stored once.
    id: String,
    text: String,
}

/// The newest first.
type Guestbook = Arc<Mutex<VecDeque<Message>>>;

async fn list(State(guestbook): State<Guestbook>) -> Json<VecDeque<Message>> {
    Json(guestbook.lock().unwrap().clone())
}

async fn add(State(guestbook): State<Guestbook>, Json(message): Json<Message>) -> StatusCode {
    let Message { id, text } = &message;
    if text.trim().is_empty() || text.chars().count() > LONGEST_TEXT || id.len() > LONGEST_ID {
        return StatusCode::UNPROCESSABLE_ENTITY;
    }
    let mut messages = guestbook.lock().unwrap();
    if messages.iter().all(|stored| stored.id != *id) {
        messages.push_front(message);
        messages.truncate(MOST_MESSAGES);
    }
    StatusCode::CREATED
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let limit = if std::env::args().nth(2).is_some_and(|flag| flag == "--closed") { 0 } else { 3 };
    let rule = Rule::new(limit, "10s").route("POST /api/messages");
    let layer = RateLimitLayer::new(Rules::builder().rule("messages", rule).build()?);
    let app = Router::new()
        .route("/api/messages", get(list).post(add).with_state(Guestbook::default()))
        .layer(layer.clone())
        .route("/api/rate-limit", layer.status_route(["messages"])?)
        .fallback_service(ServeDir::new(concat!(env!("CARGO_MANIFEST_DIR"), "/react/page/public")));

    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    let listener = tokio::net::TcpListener::bind(address).await?;
    println!("http://{}", listener.local_addr()?);
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}
