//! The form of a line.

use std::fmt::{Debug, Write};
use std::time::SystemTime;

use tracing::Level;
use tracing::field::{Field, Visit};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Default)]
pub(super) struct Line {
    connection: Option<String>,
    event: Option<String>,
    pub(super) message: String,
}

impl Visit for Line {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        match field.name() {
            "connection" => self.connection = Some(format!("{value:?}")),
            "event" => self.event = Some(format!("{value:?}")),
            "message" => self.message.insert_str(0, &format!("{value:?}")),
            name => drop(write!(self.message, " {name}={value:?}")),
        }
    }
}

impl Line {
    pub(super) fn render(&self, format: Format, time: SystemTime, level: Level) -> String {
        let time = format!("{:.3}", jiff::Timestamp::try_from(time).unwrap_or_default());
        let mut text = match (format, &self.connection) {
            (Format::Text, Some(name)) => format!("{time} {level:<5} \"{name}\": {}", self.message),
            (Format::Text, None) => format!("{time} {level:<5} {}", self.message),
            (Format::Json, _) => serde_json::json!({
                "time": time,
                "level": level.as_str().to_ascii_lowercase(),
                "connection": self.connection,
                "event": self.event,
                "message": self.message,
            })
            .to_string(),
        };
        // Nothing that is logged may start a line of its own, or steer a terminal.
        if text.contains(char::is_control) {
            text = text.replace(char::is_control, " ");
        }
        text + "\n"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_stays_on_its_line_in_both_formats() {
        let line = Line {
            connection: Some("office".into()),
            event: None,
            message: "a\n\"b\"\x1b".into(),
        };
        let render = |format| line.render(format, SystemTime::UNIX_EPOCH, Level::WARN);
        assert_eq!(
            render(Format::Text),
            "1970-01-01T00:00:00.000Z WARN  \"office\": a \"b\" \n"
        );
        let json: serde_json::Value = serde_json::from_str(&render(Format::Json)).unwrap();
        assert_eq!(json["message"], line.message);
        assert_eq!(json["connection"], "office");
    }
}
