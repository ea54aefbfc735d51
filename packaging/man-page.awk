# Turns a page of docs/ into the Markdown of a man page, for lowdown.
# Variables: name, and summary for the NAME section.

function flush_row(line,    cell, count, i) {
    gsub(/\\\|/, "\001", line)
    count = split(line, cell, / *\| */) - 1
    for (i = 2; i <= count; i++) gsub("\001", "|", cell[i])
    if (!in_table) {
        for (i = 2; i <= count; i++) heading[i] = cell[i]
        in_table = 1
    } else if (cell[2] !~ /^:?-+:?$/) {
        # A wide table does not fit a terminal, so each row becomes a tagged paragraph.
        printf "%s\n:", cell[2]
        for (i = 3; i <= count; i++) {
            labelled = count > 3 && heading[i] != "Meaning"
            printf " %s%s%s", labelled ? heading[i] ": " : "", cell[i], cell[i] ~ /\.$/ ? "" : "."
        }
        printf "\n\n"
    }
}

/^```/ { in_code = !in_code }
in_code { print; next }

{
    # Links to other pages and to headings lead nowhere in a man page.
    gsub(/\[[^]]*\]\(configuration\.md[^)]*\)/, "**multitrans.toml**(5)")
    while (match($0, /\[[^]]*\]\([^):]*\)/)) {
        link = substr($0, RSTART + 1, RLENGTH)
        $0 = substr($0, 1, RSTART - 1) substr(link, 1, index(link, "]") - 1) substr($0, RSTART + RLENGTH)
    }
}

/^\|/ { flush_row($0); next }
{ in_table = 0 }
/^# / { printf "# NAME\n\n%s - %s\n\n# DESCRIPTION\n", name, summary; next }
/^## / { print toupper(substr($0, 2)); next }
/^###/ { print substr($0, 2); next }
{ print }

END { print "\n# SEE ALSO\n\n**multitrans**(1), **multitrans.toml**(5), **multitrans-operating**(7)" }
