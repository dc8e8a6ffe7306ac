def draw_figures(board, folder):
    return {}
