/** The page's present colours and font, as a Plotly template. */
export function template() {
  const style = getComputedStyle(document.documentElement);
  const colour = (name) => style.getPropertyValue(`--${name}`).trim();
  const axis = {
    automargin: true,
    gridcolor: colour("line"),
    zeroline: false,
    ticklabelstandoff: 4,
    title: { standoff: 4, font: { size: 11 } },
    spikecolor: colour("muted"),
    spikethickness: -1,
  };
  return {
    layout: {
      font: { family: style.fontFamily, size: 11, color: colour("muted") },
      paper_bgcolor: colour("card"),
      plot_bgcolor: colour("card"),
      margin: { l: 36, r: 8, t: 8, b: 36 },
      hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("text") } },
      xaxis: axis,
      yaxis: axis,
    },
  };
}
