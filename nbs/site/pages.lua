-- Quarto loads RequireJS and jQuery from a CDN into any page with an HTML output. Ours are tables, and need neither.
local function offline(block)
  block.text = block.text:gsub('<script src="https://.-</script>', ""):gsub("<script[^>]*>define%('jquery'.-</script>", "")
  return block
end

local notebook = quarto.doc.input_file:gsub("\\", "/"):match(".*/_proc/(api/.*)")

-- A source notebook starts with its idea, so the imports of its examples are folded.
function CodeBlock(block)
  local rest = ("\n" .. block.text):gsub("\nfrom [%w_.]+ import %b()", ""):gsub("\nfrom [^\n]*", ""):gsub("\nimport [^\n]*", "")
  if notebook and block.classes:includes("cell-code") and not rest:find("%S") then
    block.attributes["code-fold"], block.attributes["code-summary"] = "true", "Imports of the examples"
    return block
  end
end

function Meta(meta)
  for index, include in ipairs(meta["header-includes"] or {}) do
    meta["header-includes"][index] = pandoc.Blocks(include):walk({ RawBlock = offline })
  end
  meta.subtitle = notebook and pandoc.Inlines(pandoc.Code("nbs/" .. notebook))
  return meta
end
