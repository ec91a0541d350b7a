//! The flags that say how to print objects.

use std::{ffi::OsStr, fs, str::FromStr};

use anyhow::{Context, Result, bail};
use clap::{
    Arg, Args, Command,
    builder::{NonEmptyStringValueParser, PossibleValue, StringValueParser, TypedValueParser},
};
use watchgate_server::jsonpath::Template;

use super::columns::CustomColumn;

const FORMATS: [&str; 11] = [
    "table",
    "wide",
    "json",
    "yaml",
    "name",
    "diff",
    "jsonpath=TEMPLATE",
    "jsonpath-file=FILE",
    "jsonpath-as-json=TEMPLATE",
    "custom-columns=HEADER:PATH,...",
    "custom-columns-file=FILE",
];

#[derive(Args)]
pub struct Output {
    /// The output format; diff is for watch
    #[arg(short = 'o', long = "output", default_value = "table", value_parser = FormatParser)]
    pub format: Format,

    /// Leave out the table's header
    #[arg(long)]
    pub(super) no_headers: bool,

    /// Add a column with all labels
    #[arg(long)]
    pub(super) show_labels: bool,

    /// Add a column for each of these labels
    #[arg(short = 'L', long, value_delimiter = ',', value_name = "LABELS")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub(super) label_columns: Vec<String>,
}

#[derive(Clone)]
pub enum Format {
    Table { wide: bool },
    Json,
    Yaml,
    Name,
    Diff,
    JsonPath(Template),
    JsonPathAsJson(Template),
    CustomColumns(Vec<CustomColumn>),
}

impl Format {
    pub fn is_table(&self) -> bool {
        matches!(self, Self::Table { .. })
    }
}

impl FromStr for Format {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, argument) = text.split_once('=').unwrap_or((text, ""));
        let file =
            || fs::read_to_string(argument).with_context(|| format!("cannot read {argument}"));
        Ok(match (name.to_ascii_lowercase().as_str(), argument.is_empty()) {
            ("table" | "", true) => Self::Table { wide: false },
            ("wide", true) => Self::Table { wide: true },
            ("json", true) => Self::Json,
            ("yaml", true) => Self::Yaml,
            ("name", true) => Self::Name,
            ("diff", true) => Self::Diff,
            ("jsonpath", false) => Self::JsonPath(argument.parse()?),
            ("jsonpath-file", false) => Self::JsonPath(file()?.parse()?),
            ("jsonpath-as-json", false) => Self::JsonPathAsJson(argument.parse()?),
            ("custom-columns", false) => Self::CustomColumns(CustomColumn::parse_list(argument)?),
            ("custom-columns-file", false) => {
                Self::CustomColumns(CustomColumn::parse_file(&file()?)?)
            }
            ("go-template" | "go-template-file" | "template" | "templatefile", _) => {
                bail!("Go templates are not supported; use jsonpath=TEMPLATE")
            }
            _ => bail!("expected one of {}", FORMATS.join(", ")),
        })
    }
}

/// `Format::from_str`, with the values for `--help` and completions.
#[derive(Clone)]
struct FormatParser;

impl TypedValueParser for FormatParser {
    type Value = Format;

    fn parse_ref(
        &self,
        command: &Command,
        arg: Option<&Arg>,
        value: &OsStr,
    ) -> Result<Format, clap::Error> {
        let parse = |text: String| text.parse::<Format>().map_err(|error| format!("{error:#}"));
        StringValueParser::new().try_map(parse).parse_ref(command, arg, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(FORMATS.into_iter().map(PossibleValue::new)))
    }
}
