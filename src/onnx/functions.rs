//! Replaces each call of a function that the model defines by a copy of the function's nodes.

use prost::Message;
use rustc_hash::FxHashMap;

use super::decode_limits::{EntryCounter, Part};
use super::proto::{Attribute, Function, Model, Node};
use crate::error::{Result, ensure};

/// How deep calls and subgraphs may nest, which also stops a function that calls itself.
const MAX_DEPTH: usize = 64;

/// The maximum number of entries and encoded bytes of all the copies: functions that call others twice grow
/// exponentially.
const MAX_ENTRIES: usize = 1 << 20;
const MAX_BYTES: usize = 1 << 28;

pub fn inline(model: &mut Model) -> Result<()> {
    let functions =
        model.functions.iter().map(|own| ([&own.domain, &own.name, &own.overload].map(String::clone), own));
    let mut inliner =
        Inliner { functions: functions.collect(), calls: 0, counter: EntryCounter::default(), bytes: 0 };
    match &mut model.graph {
        Some(graph) if !model.functions.is_empty() => inliner.expand(&mut graph.nodes, 0),
        _ => Ok(()),
    }
}

struct Inliner<'m> {
    /// By domain, name and overload.
    functions: FxHashMap<[String; 3], &'m Function>,
    calls: usize,
    counter: EntryCounter,
    bytes: usize,
}

/// One call of a function.
struct Site<'c> {
    /// The caller's value for each of the function's inputs: an empty name if it gives none.
    inputs: FxHashMap<&'c str, &'c str>,
    /// The caller's attributes, and the defaults of those that it leaves out.
    attributes: FxHashMap<&'c str, &'c Attribute>,
    /// Sets the function's own values apart from those of any other call.
    prefix: String,
}

impl Inliner<'_> {
    fn expand(&mut self, nodes: &mut Vec<Node>, depth: usize) -> Result<()> {
        ensure!(depth <= MAX_DEPTH, Unsupported, "the model's functions nest more than {MAX_DEPTH} deep");
        for mut node in std::mem::take(nodes) {
            let key = [&node.domain, &node.operator, &node.overload].map(String::clone);
            let Some(&function) = self.functions.get(&key) else {
                for graph in node.attributes.iter_mut().filter_map(|attribute| attribute.graph.as_mut()) {
                    self.expand(&mut graph.nodes, depth + 1)?;
                }
                nodes.push(node);
                continue;
            };
            self.calls += 1;
            self.spend_on(function, Part::Function)?;
            let max = function.inputs.len();
            ensure!(
                node.inputs.len() <= max,
                Format,
                "the function {:?} takes at most {max} inputs",
                function.name
            );
            let given = node.inputs.iter().map(String::as_str).chain(std::iter::repeat(""));
            let attributes = function.defaults.iter().chain(&node.attributes);
            let site = Site {
                inputs: function.inputs.iter().map(String::as_str).zip(given).collect(),
                attributes: attributes.map(|attribute| (&attribute.name[..], attribute)).collect(),
                prefix: format!("{}#{}/", function.name, self.calls),
            };
            let mut body = function.nodes.clone();
            body.iter_mut().try_for_each(|node| self.bind(node, &site))?;
            for (own, given) in function.outputs.iter().zip(&node.outputs) {
                let (inputs, outputs) = (vec![self.renamed(own, &site)?], vec![given.clone()]);
                body.push(Node { operator: "Identity".to_owned(), inputs, outputs, ..Node::default() });
            }
            self.expand(&mut body, depth + 1)?;
            nodes.append(&mut body);
        }
        Ok(())
    }

    /// Gives a copy of a function's node the caller's values and attributes.
    fn bind(&mut self, node: &mut Node, site: &Site<'_>) -> Result<()> {
        for name in node.inputs.iter_mut().chain(&mut node.outputs).chain([&mut node.name]) {
            *name = self.renamed(name, site)?;
        }
        for mut attribute in std::mem::take(&mut node.attributes) {
            if attribute.reference.is_empty() {
                if let Some(graph) = &mut attribute.graph {
                    let ports = graph.inputs.iter_mut().chain(&mut graph.outputs).map(|port| &mut port.name);
                    for name in ports.chain(graph.initializers.iter_mut().map(|tensor| &mut tensor.name)) {
                        *name = self.renamed(name, site)?;
                    }
                    graph.nodes.iter_mut().try_for_each(|node| self.bind(node, site))?;
                }
                node.attributes.push(attribute);
                continue;
            }
            if let Some(&given) = site.attributes.get(&attribute.reference[..]) {
                self.spend_on(given, Part::Attribute)?;
                node.attributes.push(Attribute { name: attribute.name, ..given.clone() });
            }
        }
        Ok(())
    }

    fn renamed(&mut self, name: &str, site: &Site<'_>) -> Result<String> {
        let renamed = match site.inputs.get(name) {
            _ if name.is_empty() => String::new(),
            Some(&given) => given.to_owned(),
            None => format!("{}{name}", site.prefix),
        };
        self.spend(renamed.len())?;
        Ok(renamed)
    }

    /// Pays for a copy of `message`. That also bounds the nesting of a subgraph that is passed from call to call.
    fn spend_on(&mut self, message: &impl Message, part: Part) -> Result<()> {
        let bytes = message.encode_to_vec();
        self.counter.count(part, &bytes)?;
        self.spend(bytes.len())
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.bytes += bytes;
        let fits = self.bytes <= MAX_BYTES && self.counter.entries <= MAX_ENTRIES;
        ensure!(fits, Unsupported, "the model's functions grow too large when inlined");
        Ok(())
    }
}
