//! Replaces each call of a function that the model defines by a copy of the function's nodes.

use prost::Message;
use rustc_hash::FxHashMap;

use super::proto::{Attribute, Function, Model, Node};
use crate::error::{Result, ensure};

/// How deep calls and subgraphs may nest, which also stops a function that calls itself.
const MAX_DEPTH: usize = 64;

/// About the most memory that the copies may take: functions that call others twice grow exponentially.
const MAX_BYTES: usize = 1 << 28;

pub fn inline(model: &mut Model) -> Result<()> {
    let functions =
        model.functions.iter().map(|own| ([&own.domain, &own.name, &own.overload].map(String::clone), own));
    let mut inliner = Inliner { functions: functions.collect(), calls: 0, bytes: 0 };
    match &mut model.graph {
        Some(graph) if !model.functions.is_empty() => inliner.expand(&mut graph.nodes, 0),
        _ => Ok(()),
    }
}

struct Inliner<'m> {
    /// By domain, name and overload.
    functions: FxHashMap<[String; 3], &'m Function>,
    calls: usize,
    bytes: usize,
}

/// One call of a function.
struct Site<'c> {
    function: &'c Function,
    caller: &'c Node,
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
            let site = Site { function, caller: &node, prefix: format!("{}#{}/", function.name, self.calls) };
            self.spend(function.encoded_len())?;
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
        self.spend(size_of::<Node>() + node.attributes.len() * size_of::<Attribute>())?;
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
            let mut given = site.caller.attributes.iter().chain(&site.function.defaults);
            if let Some(given) = given.find(|given| given.name == attribute.reference) {
                self.spend(given.encoded_len())?;
                node.attributes.push(Attribute { name: attribute.name, ..given.clone() });
            }
        }
        Ok(())
    }

    fn renamed(&mut self, name: &str, site: &Site<'_>) -> Result<String> {
        let renamed = match site.function.inputs.iter().position(|input| input == name) {
            _ if name.is_empty() => String::new(),
            Some(number) => site.caller.inputs.get(number).cloned().unwrap_or_default(),
            None => format!("{}{name}", site.prefix),
        };
        self.spend(size_of::<String>() + renamed.len())?;
        Ok(renamed)
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.bytes += bytes;
        ensure!(self.bytes <= MAX_BYTES, Unsupported, "the model's functions grow too large when inlined");
        Ok(())
    }
}
